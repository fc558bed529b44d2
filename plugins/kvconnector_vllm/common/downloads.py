"""Finds this machine's copy of a repository on the hub that vLLM uses, without using the network."""

from vllm import envs


def downloaded(hub_id: str, revision: str | None = None, cache_dir: str | None = None) -> str:
    """Return the folder of the downloaded copy. The hub is not asked: it may have a newer revision or be unreachable.

    Raises `OSError` or `ValueError` if there is none.
    """
    if envs.VLLM_USE_MODELSCOPE:
        from modelscope.hub.snapshot_download import snapshot_download as from_modelscope

        try:
            return str(from_modelscope(hub_id, revision=revision, local_files_only=True))
        except Exception as error:  # foreign code, whose errors have no common class across versions
            raise OSError(str(error)) from error
    from huggingface_hub import snapshot_download

    # vLLM downloads only some of a repository's files, so none is required to be there.
    found = snapshot_download(
        hub_id, revision=revision, local_files_only=True, cache_dir=cache_dir, ignore_patterns="*"
    )
    return str(found)
