"""Whatever hooks and layers a module has, `load_model` does what `load_state_dict` does."""

import collections
import copy
import io
import random

import pytest

from tests.formats.samples import in_memory
from tests.support import optional

torch = optional("torch")
nn = torch.nn
TwoTensor = optional("torch.testing._internal.two_tensor").TwoTensor
ours = optional("gds_store.adapters.torch")

pytestmark = pytest.mark.filterwarnings("ignore")


class Versioned(nn.Linear):
    """Its first version held the weight transposed."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version") == 1 and prefix + "weight" in state:
            state[prefix + "weight"] = state[prefix + "weight"].T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Caching(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.note = self.weight.tolist()


class Adopting(nn.Linear):
    """It takes the state dict's tensor itself, whatever the shape."""

    def _load_from_state_dict(self, state, prefix, *rest):
        if prefix + "weight" in state:
            self.weight = nn.Parameter(state[prefix + "weight"])
        if prefix + "bias" in state:
            self.bias.data.copy_(state[prefix + "bias"].detach())


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.note = {"steps": int(torch.randint(99, ())), "scales": [torch.rand(2)]}

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note.update(state)


class Clipping(nn.Parameter):
    def copy_(self, other):
        return super().copy_(other.clamp(-0.1, 0.1))


class Doubling(nn.Module):
    def forward(self, weight):
        return 2 * weight


def changed(change, module=None):
    change(module := module or nn.Linear(3, 3))
    return module


def tie(module):
    module[1].weight = module[0].weight


def with_views(module):
    module.register_buffer("rows", module.weight.detach()[1:])


def parametrize(module):
    nn.utils.parametrize.register_parametrization(module, "weight", Doubling())


def observed():
    observer = torch.ao.quantization.PerChannelMinMaxObserver()
    return changed(lambda module: module(torch.rand(3, 2)), observer)


def doubled(module):
    module.weight = nn.Parameter(TwoTensor(torch.rand(3, 3), torch.rand(3, 3)))


def quantized():
    layer = torch.ao.nn.quantized.dynamic.Linear(3, 3)
    layer.set_weight_bias(torch.quantize_per_tensor(torch.rand(3, 3), 0.1, 0, torch.qint8), None)
    return layer


def same(make):
    return make, make


# What was saved, and what it is loaded into.
LAYERS = {
    "linear": same(lambda: nn.Linear(3, 3)),
    "narrower": (lambda: nn.Linear(3, 3).double(), lambda: nn.Linear(3, 3).bfloat16()),
    "batch norm": same(lambda: changed(lambda m: m(torch.rand(4, 3)), nn.BatchNorm1d(3))),
    "instance norm": same(lambda: nn.InstanceNorm1d(3, track_running_stats=True)),
    "lstm": same(lambda: nn.LSTM(2, 2)),
    "old weight norm": (
        lambda: changed(nn.utils.weight_norm),
        lambda: changed(nn.utils.parametrizations.weight_norm),
    ),
    "spectral norm": same(lambda: changed(nn.utils.spectral_norm)),
    "parametrized": same(lambda: changed(parametrize)),
    "versioned": (lambda: changed(lambda m: setattr(m, "_version", 1)), lambda: Versioned(3, 3)),
    "current": same(lambda: Versioned(3, 3)),
    "caching": same(lambda: Caching(3, 3)),
    "adopting": (lambda: nn.Linear(5, 3), lambda: Adopting(3, 3)),
    "tied": same(lambda: changed(tie, nn.Sequential(nn.Embedding(3, 3), nn.Linear(3, 3)))),
    "untied": (
        lambda: nn.Sequential(nn.Embedding(3, 3), nn.Linear(3, 3)),
        lambda: changed(tie, nn.Sequential(nn.Embedding(3, 3), nn.Linear(3, 3))),
    ),
    "views": same(lambda: changed(with_views)),
    "lazy": (lambda: nn.Linear(4, 3), lambda: nn.LazyLinear(3)),
    "observer": (observed, torch.ao.quantization.PerChannelMinMaxObserver),
    "clipping": same(lambda: changed(lambda m: setattr(m, "bias", Clipping(torch.rand(3))))),
    "wrapper": (lambda: nn.Linear(3, 3), lambda: changed(doubled)),
    "integers": [
        lambda dtype=dtype: changed(
            lambda m: m.register_buffer("n", (torch.rand(3) * 99).to(dtype))
        )
        for dtype in (torch.float32, torch.int8)
    ],
    "extra state": same(Counting),
    "quantized": same(quantized),
}
ONLY_PICKLED = {"extra state", "quantized"}


def scale(module, state, prefix, *rest):
    for name in [name for name in state if name.startswith(prefix) and name.endswith("bias")]:
        state[name] = 3 * state[name]


def negate_in_place(module, state, prefix, *rest):
    for name in [name for name in state if name.startswith(prefix) and name.endswith("bias")]:
        state[name].neg_()


def drop_strays(module, state, prefix, *rest):
    state.pop(prefix + "stray", None)


def keep_a_tensor(module, state, prefix, *rest):
    module.kept = state.get(prefix + "stray")


def forgive(module, names):
    names.missing_keys.clear()


def look(module, names):
    plain = [p for p in module.parameters() if type(p) is nn.Parameter]
    module.seen = [p.detach().double().numpy().sum() for p in plain]


def shift(module, names):
    for parameter in module.parameters():
        if not nn.parameter.is_lazy(parameter):
            parameter.data.add_(1)


def refuse(module, names):
    raise OverflowError


HOOKS = [scale, negate_in_place, drop_strays, keep_a_tensor, forgive, look, shift] * 3 + [refuse]


def tree_of(rng, depth=2):
    children = [
        tree_of(rng, depth - 1) if depth and rng.random() < 0.3 else rng.choice([*LAYERS])
        for _ in range(rng.randint(1, 3))
    ]
    return children, rng.sample(HOOKS, rng.choice([0, 0, 1, 2]))


def build(tree, side, calls):
    if isinstance(tree, str):
        return LAYERS[tree][side]()
    module = nn.Sequential(*(build(child, side, calls) for child in tree[0]))
    for hook in tree[1]:
        is_post = hook in (forgive, look, shift, refuse)
        kind = "post" if is_post else "pre"
        register = getattr(module, f"register_load_state_dict_{kind}_hook")
        counted = lambda *arguments, hook=hook: calls.append(hook) or hook(*arguments)  # noqa: E731
        register(counted if len(tree[0]) % 2 else hook)  # Bare ones may get unread tensors.
    return module


def kinds_in(tree):
    return {tree} if isinstance(tree, str) else {k for child in tree[0] for k in kinds_in(child)}


def damaged(rng, state):
    plain = [name for name, value in state.items() if name.endswith(("bias", "tracked"))]
    for damage in rng.choices(
        ["lacks", "stray", "shape", "no versions", None], [2, 2, 1, 1, 6], k=2
    ):
        if damage == "lacks" and plain:
            state.pop(rng.choice(plain), None)
        elif damage == "stray":
            state["stray"] = torch.rand(2)
        elif damage == "shape" and plain:
            state[rng.choice(plain)] = torch.rand(7)
        elif damage == "no versions":
            vars(state).pop("_metadata", None)
    return state


def plain(value):
    if isinstance(value, TwoTensor):
        return plain([value.a, value.b])
    if nn.parameter.is_lazy(value):
        return "lazy"
    if isinstance(value, torch.Tensor):
        return (
            value.dtype,
            value.shape,
            value.dequantize().tolist() if value.is_quantized else value.tolist(),
        )
    if isinstance(value, dict):
        return {key: plain(member) for key, member in value.items()}
    return [*map(plain, value)] if isinstance(value, list | tuple) else value


def all_of(module):
    notes = [[vars(m).get(name) for name in ("note", "seen", "kept")] for m in module.modules()]
    kinds = [(type(p), p.requires_grad) for p in module.parameters()]
    return plain([module.state_dict(keep_vars=True), notes, kinds])


def stored(rng, state, is_pickled):
    """Its location, and the state dict that its own library reads there."""
    if is_pickled:
        is_nested = rng.random() < 0.3 and any(name[0].isdigit() for name in state)
        torch.save({"model": state, "epoch": 3} if is_nested else state, file := io.BytesIO())
        return in_memory(file.getvalue()), copy.deepcopy(state)
    state = {name: tensor.clone() for name, tensor in state.items()}
    return in_memory(optional("safetensors.torch").save(state)), state


def compare(rng):
    tree, strict, calls = tree_of(rng), rng.random() < 0.5, ([], [])
    state = damaged(rng, build(tree, 0, []).state_dict())
    location, state = stored(rng, state, bool(kinds_in(tree) & ONLY_PICKLED) or rng.random() < 0.5)
    seed, modules = rng.getrandbits(32), []
    for made in calls:
        torch.manual_seed(seed)
        modules.append(build(tree, 1, made))
    theirs, mine = modules
    before, tensors = all_of(mine), [*map(id, mine.parameters())]
    try:
        expected = tuple(theirs.load_state_dict(state, strict))
    except Exception as error:
        with pytest.raises(ValueError if "in loading state_dict" in str(error) else type(error)):
            ours.load_model(mine, location, strict=strict)
        assert (all_of(mine), [*map(id, mine.parameters())]) == (before, tensors)
        return "refused by both"
    missing, unexpected = ours.load_model(mine, location, strict=strict)
    assert (missing, sorted(unexpected)) == (expected[0], sorted(expected[1]))
    assert all_of(mine) == all_of(theirs)
    assert calls[0] == calls[1]
    return "loaded"


def test_modules_with_any_hooks(long, seed, tally):
    outcomes = collections.Counter()
    for number in range(3000 if long else 100):
        torch.manual_seed(number)
        try:
            outcomes[compare(random.Random(f"{seed} {number}"))] += 1
        except BaseException as error:
            error.add_note(f"module {number}: {tree_of(random.Random(f'{seed} {number}'))}")
            raise
    for outcome, count in outcomes.items():
        tally(f"modules: {outcome}", count)
    assert len(outcomes) == 2
