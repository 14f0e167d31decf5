"""vLLM's `--load-format gds_store`. vLLM finds it by its entry point."""


def register() -> None:
    from vllm.model_executor.model_loader import register_model_loader

    from ._loader import GdsStoreLoader

    register_model_loader("gds_store")(GdsStoreLoader)
