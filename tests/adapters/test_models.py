"""Whole modules, beside `load_state_dict`."""

import pytest

import gds_store as gs
from tests.support import optional

torch = optional("torch")
load_model = optional("gds_store.adapters.torch").load_model


class Model(torch.nn.Module):
    def __init__(self, state=None):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(5, 4), torch.nn.Linear(4, 5)
        self.head.weight = self.embed.weight
        self.norm, self.rnn = torch.nn.BatchNorm1d(4), torch.nn.LSTM(4, 4)
        self.frozen = torch.nn.Parameter(torch.randn(3, 2).T, requires_grad=False)
        self.register_buffer("table", torch.arange(3, device="cpu"), persistent=False)
        self.state = state

    def forward(self, tokens):
        return self.head(self.rnn(self.norm(self.embed(tokens)))[0])

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize("suffix", ["pt", "safetensors"])
def test_ties_buffers_and_extra_state(tmp_path, device, suffix):
    scale = torch.randn(2)
    saved = Model({"steps": 3, "scales": [scale]} if suffix == "pt" else scale)
    saved(tokens := torch.arange(5))
    state, path = saved.state_dict(), tmp_path / f"m.{suffix}"
    if suffix == "pt":
        torch.save(state, path)
    else:
        gs.save(path, {name: t for name, t in state.items() if name != "head.weight"})
    with torch.device(device):
        model = Model()
    assert load_model(model, path, device="cpu") == ([], [])
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.head.weight is model.embed.weight
    assert (model.head.weight.requires_grad, model.frozen.requires_grad) == (True, False)
    assert torch.equal(model(tokens), saved(tokens))


def test_names_that_do_not_fit_change_nothing_unless_allowed(tmp_path):
    gs.save(path := tmp_path / "m.safetensors", {"w": torch.ones(2, 2), "other": torch.ones(1)})
    model, options = torch.nn.Linear(2, 2).bfloat16(), {"rename": {"w": "weight"}}
    with pytest.raises(ValueError, match=r"lacks 'bias' of the module's.* lacks 'other'"):
        load_model(model, path, **options)
    assert model.weight.sum() != 4
    assert load_model(model, path, strict=False, **options) == (["bias"], ["other"])
    assert (model.weight.sum(), model.weight.dtype) == (4, torch.bfloat16)


def test_no_meta_tensor_is_left_without_values(tmp_path):
    gs.save(path := tmp_path / "m.safetensors", {"weight": torch.ones(2, 2)})
    model = torch.nn.Linear(2, 2, device="meta")
    model.register_buffer("angles", torch.ones(1, device="meta"), persistent=False)
    model.scale = torch.ones(1, device="meta")
    with pytest.raises(ValueError, match="'bias', 'angles', 'scale' are meta tensors"):
        load_model(model, path, strict=False, device="cpu")
    assert model.weight.is_meta


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_hooks_run_and_parameters_keep_their_class(tmp_path, device):
    class Special(torch.nn.Parameter):
        pass

    def double(module, state, *rest):
        state["weight"] = 2 * state["weight"]

    gs.save(path := tmp_path / "m.safetensors", {"weight": torch.ones(2)})
    model, sums = torch.nn.Module(), []
    model.weight = Special(torch.zeros(2, device=device))
    model.register_load_state_dict_pre_hook(double)
    model.register_load_state_dict_post_hook(lambda m, _: sums.append(m.weight.sum().item()))
    load_model(model, path, device="cpu")
    assert (sums, type(model.weight)) == ([4], Special)
