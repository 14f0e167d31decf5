"""Every sample of tar shards comes in each epoch, and a resume is exact or refused."""

import io
import tarfile
from itertools import chain, islice

import pytest

import gds_store as gs
from gds_store.flow.epoch import Consumer, EpochPlan, Position
from gds_store.flow.sources import tars
from tests.flow.parts import parts_of
from tests.support import optional

torch = optional("torch")

from gds_store.adapters.torch import FlowDataset  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


def number_of(sample):
    return int(sample["__key__"])


def shards(folder, counts, seed=0):
    """Up to 18 empty samples make a shard of one size."""
    numbers = iter(range(sum(counts)))
    for shard, count in enumerate(counts):
        with tarfile.open(folder / f"{shard:03}.tar", "w") as archive:
            for number in islice(numbers, count):
                archive.addfile(tarfile.TarInfo(f"{number}.cls"), io.BytesIO())
    store = gs.Store(folder, device="cpu")
    return gs.Flow.from_tar((store, "*.tar"), shuffle_seed=seed).map(number_of)


def epoch_of(flow, steps, ranks, workers, epoch=0):
    source, operators = parts_of(flow)
    division = EpochPlan(source.in_epoch(epoch), operators, "repeat", steps)
    consumers = [Consumer(r, ranks, w, workers) for r in range(ranks) for w in range(workers)]
    return [[*division.items(consumer, Position())] for consumer in consumers]


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize(("ranks", "workers"), [(1, 2), (2, 1), (2, 2), (4, 3)])
@pytest.mark.parametrize("counts", [[30] * 7 + [3], [1, 18] * 8])
def test_steps_that_cover_all_samples_give_all(tmp_path, counts, ranks, workers, seed):
    flow, steps = shards(tmp_path, counts, seed), -(-sum(counts) // ranks)
    given = [*chain(*epoch_of(flow, steps, ranks, workers))]
    assert (len(given), {*given}) == (steps * ranks, {*range(sum(counts))})


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(tars, "_LARGE_BYTES", 0)


def test_large_data_goes_by_whole_shards_and_each_epoch_cuts_a_few_others(tmp_path, large):
    flow, lost = shards(tmp_path, [10] * 100 + [8]), []
    for epoch in range(3):
        shares = epoch_of(flow, 504, 2, 1, epoch)
        assert all(len({number // 10 for number in share}) <= 58 for share in shares)
        lost.append(frozenset(range(1008)).difference(*shares))
    assert len({*lost}) == 3
    assert max(map(len, lost)) <= 10


def test_large_data_in_unequal_shards_loses_nothing(tmp_path, large):
    flow = shards(tmp_path, [100] * 7 + [10])
    assert sorted(chain(*epoch_of(flow, 355, 2, 1))) == [*range(710)]


def test_large_shards_of_one_size_and_unequal_counts_are_refused(tmp_path, large):
    with pytest.raises(ValueError, match="equally many samples"):
        epoch_of(shards(tmp_path, [1] * 7 + [17]), 12, 2, 1)


def test_large_data_without_a_seed_is_exact_or_refused(tmp_path, large, monkeypatch):
    flow = shards(tmp_path, [9, 10] * 4, None)
    assert sorted(chain(*epoch_of(flow, 38, 2, 1))) == [*range(76)]
    monkeypatch.setattr(gs.Store, "remote", True, raising=False)
    with pytest.raises(ValueError, match="shuffle_seed"):
        epoch_of(flow, 38, 2, 1)


def test_a_place_from_without_steps_is_refused_with_them(tmp_path):
    parts, place = parts_of(shards(tmp_path, [3, 9], None)), Position()
    next(EpochPlan(*parts, None, None).items(Consumer(0, 2), place))
    for position in place, Position(1):
        with pytest.raises(ValueError, match="steps="):
            next(EpochPlan(*parts, "repeat", 6).items(Consumer(0, 2), position))


def test_lightning_without_a_length_resumes_only_from_an_epochs_end(tmp_path):
    lightning = optional("lightning")
    stateful = optional("torchdata.stateful_dataloader").StatefulDataLoader
    flow = shards(tmp_path, [4, 4, 3])

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

        def training_step(self, batch):
            self.seen.append((self.current_epoch, batch.tolist()))
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(name=None, steps=None):
        saver = lightning.pytorch.callbacks.ModelCheckpoint
        savers = [
            saver(tmp_path, f"{steps}-{{step}}", every_n_train_steps=1, save_top_k=-1),
            saver(tmp_path, f"{steps}-{{epoch}}", save_top_k=-1),
        ]
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, logger=False, callbacks=savers)
        loader = stateful(FlowDataset(flow, steps=steps), batch_size=3)
        trainer.fit(module := Module(), loader, ckpt_path=name and tmp_path / f"{name}.ckpt")
        return module.seen

    whole = fit()
    for step in 1, 3, 6:
        with pytest.raises(ValueError, match="steps="):
            fit(f"None-step={step}")
    assert fit("None-epoch=0") == whole[4:]
    assert fit("None-step=4") == whole[4:]
    assert fit(steps=11) == whole
    assert fit("11-step=3", steps=11) == whole[3:]


def test_trainer_without_a_length_resumes_only_in_the_first_epoch(tmp_path, request):
    transformers = optional("transformers")
    # Later tests would find accelerate in use.
    state = optional("accelerate.state").AcceleratorState
    request.addfinalizer(lambda: state._reset_state(reset_partial_state=True))
    flow = shards(tmp_path, [4, 4, 3]).map(lambda number: {"x": number})

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

        def forward(self, x):
            self.seen += [x.tolist()] * self.training
            return {"loss": self.weight.sum()}

    def train(step=None, steps=None):
        options = {"per_device_train_batch_size": 3, "use_cpu": True, "report_to": []}
        arguments = transformers.TrainingArguments(
            str(tmp_path), max_steps=10, save_steps=1, eval_strategy="epoch", **options
        )
        data = FlowDataset(flow, ranks=None, steps=steps)
        trainer = transformers.Trainer(Model(), arguments, train_dataset=data, eval_dataset=data)
        trainer.train(step and str(tmp_path / f"checkpoint-{step}"))
        return trainer.model.seen

    whole = train()
    for step in 5, 8:
        with pytest.raises(ValueError, match="steps="):
            train(step)
    assert train(6, steps=11) == whole[6:]
    for step in 4, 2:
        assert train(step) == whole[step:]
