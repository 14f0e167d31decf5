"""Trains a tiny model on two ranks over gloo, and writes down which samples each step has seen.

Usage: python -m tests.campaign.trainers FOLDER JOB. The samples lie beside FOLDER. JOB is JSON, and
runs twice: it is killed after step `kill_at`, and then resumes from its latest checkpoint.
"""

import json
import multiprocessing
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from gds_store.adapters.torch import FlowDataset

import gds_store as gs

RANKS, EPOCHS, BATCH = 2, 2, 4


def dataset_of(folder, job, **options):
    store = gs.Store(folder.parent, device="cpu")
    if job["source"] == "tar":
        flow = gs.Flow.from_tar((store, "*.tar"), shuffle_seed=1).map(lambda s: s["cls"])
    else:
        flow = gs.Flow.from_files((store, "*.bin"), shuffle_seed=1)
    return FlowDataset(flow.map(lambda data: {"x": data}), steps=job.get("steps"), **options)


def note(folder, epoch, step, batch):
    with (folder / f"{dist.get_rank()}.log").open("a") as log:
        print(json.dumps([epoch, step, batch.flatten().tolist()]), file=log)


def kill_after(job, step):
    if step == job["kill_at"]:
        dist.barrier()
        os.killpg(0, signal.SIGKILL)  # The rank leads a group, with its workers.


def with_transformers():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    def train(folder, job, resumes):
        class Model(torch.nn.Linear):
            def forward(self, x):
                note(folder, watcher.epoch, trainer.state.global_step + 1, x)
                return {"loss": super().forward(x.float() / 256).square().mean()}

        class Watcher(TrainerCallback):
            def on_epoch_begin(self, args, state, control, **_):
                self.epoch = int(state.epoch or 0)

            def on_step_begin(self, args, state, control, **_):
                if not resumes:
                    kill_after(job, state.global_step)

        arguments = TrainingArguments(
            str(folder),
            use_cpu=True,
            num_train_epochs=EPOCHS,
            per_device_train_batch_size=BATCH,
            dataloader_num_workers=job["workers"],
            dataloader_persistent_workers=job.get("persistent", False),
            accelerator_config={"dispatch_batches": job.get("dispatch")},
            save_steps=job["save_every"],
            report_to=[],
            disable_tqdm=True,
        )
        dataset, watcher = dataset_of(folder, job, ranks=None), Watcher()
        trainer = Trainer(Model(1, 1), arguments, train_dataset=dataset, callbacks=[watcher])
        trainer.train(resume_from_checkpoint=resumes)

    return train


def with_lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Loader(StatefulDataLoader):
        def __iter__(self):
            is_empty = True
            for batch in super().__iter__():
                is_empty = False
                yield batch
            if is_empty:
                yield from super().__iter__()

    def train(folder, job, resumes):
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def train_dataloader(self):
                return (StatefulDataLoader if job.get("bare") else Loader)(
                    dataset_of(folder, job),
                    batch_size=BATCH,
                    num_workers=job["workers"],
                    persistent_workers=job.get("persistent", False),
                )

            def on_train_batch_start(self, batch, number):
                if not resumes:
                    kill_after(job, self.global_step)

            def training_step(self, batch):
                note(folder, self.current_epoch, self.global_step + 1, batch["x"])
                return self.layer(batch["x"].float() / 256).square().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        saver = ModelCheckpoint(folder, "latest", every_n_train_steps=job["save_every"])
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=RANKS,
            strategy="ddp",
            max_epochs=EPOCHS,
            callbacks=[saver],
            reload_dataloaders_every_n_epochs=job.get("reload", 0),
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Model(), ckpt_path=folder / "latest.ckpt" if resumes else None)

    return train


def serve(train, folder, job, rank, resumes):
    os.setsid()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS), MASTER_PORT="0")
    torch.set_num_threads(1)
    place = {"rank": rank, "world_size": RANKS, "timeout": timedelta(seconds=90)}
    dist.init_process_group("gloo", f"file://{folder}/meeting-{resumes}", **place)
    train(folder, job, resumes)
    dist.barrier()


def main():
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    context = multiprocessing.get_context("fork")
    (folder := Path(sys.argv[1])).mkdir()
    job = json.loads(sys.argv[2])
    train = {"transformers": with_transformers, "lightning": with_lightning}[job["by"]]()
    for resumes in False, True:
        ranks = [
            context.Process(target=serve, args=(train, folder, job, rank, resumes))
            for rank in range(RANKS)
        ]
        for verb in "start", "join":
            for process in ranks:
                getattr(process, verb)()
        codes = [process.exitcode for process in ranks]
        assert codes == [0] * RANKS if resumes else -signal.SIGKILL in codes, (job, codes)


if __name__ == "__main__":
    main()
