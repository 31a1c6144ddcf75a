import pytest


@pytest.fixture(scope="session")
def flux_folder(tmp_path_factory):
    """A dense model, in so many files that weights and their biases lie apart."""
    from tests.diffusers.support import tiny_flux

    folder = tmp_path_factory.mktemp("flux")
    tiny_flux().save_pretrained(folder, max_shard_size="66KB")
    return folder


@pytest.fixture(scope="session")
def pipeline_folder(tmp_path_factory):
    from tests.diffusers.support import tiny_pipeline

    folder = tmp_path_factory.mktemp("pipeline")
    tiny_pipeline().save_pretrained(folder)
    return folder
