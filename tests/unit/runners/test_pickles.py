import torch

from runners.base import pickles


def test_a_tensor_loads_without_the_library_that_replaced_torchs_loader(monkeypatch):
    def replaced(_data):
        raise AssertionError("the loader of the job that pickled it was called")

    with monkeypatch.context() as engine:
        engine.setattr(torch.storage, "_load_from_bytes", replaced)
        assert torch.zeros(1).untyped_storage().__reduce__()[0] is replaced
        data = pickles.dumps({"weight": torch.arange(3.0)})
    assert pickles.loads(data)["weight"].tolist() == [0, 1, 2]
