import json
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton.setup_error import SetupError
from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.native.packing import Weight
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.weights.checkpoint import Checkpoint
from support.native import assert_same_bits, backend, load_model, stale_cache

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(autouse=True)
def weight_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KVBATON_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(small, tmp_path):
    return Path(shutil.copytree(small("llama", sharded=False), tmp_path / "model"))


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")


def logits(folder):
    return load_model(folder)[0].forward([Span([5, 900, 17], 0, [[0]], 3)]).values


def test_the_digest_names_the_contents_and_not_the_files(small, folder, weight_cache):
    sharded = small("llama", sharded=True)
    assert len(Checkpoint(sharded).stamps) > 1
    digest = load_model(folder)[0].digest
    assert load_model(sharded)[0].digest == digest
    assert len(list(weight_cache.glob("*.weights"))) == 1

    before = logits(folder)
    rewrite(folder, lambda tensors: tensors | {UP: -tensors[UP]})
    assert load_model(folder)[0].digest != digest
    assert (logits(folder) != before).any()


def test_a_large_tensor_is_hashed_without_being_held_whole(tmp_path):
    save_file({"table": torch.arange(10**7, dtype=torch.int32)}, tmp_path / "model.safetensors")
    checkpoint = Checkpoint(tmp_path)
    tracemalloc.start()
    contents = checkpoint.contents(lambda share: None)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < checkpoint.tensors["table"].size / 2
    with mock.patch("kvbaton_engine.weights.checkpoint._HASHED_AT_ONCE", 1 << 30):
        assert checkpoint.contents(lambda share: None) == contents


def test_workers_that_start_together_hash_and_pack_once(folder):
    with (
        mock.patch.object(Checkpoint, "contents", autospec=True, side_effect=Checkpoint.contents) as digest,
        mock.patch.object(Weight, "pack", autospec=True, side_effect=Weight.pack) as pack,
        ThreadPoolExecutor(4) as executor,
    ):
        list(executor.map(lambda on: load_model(folder, on=on), [backend() for _ in range(4)]))
        load_model(folder)
    packed = [call.args[0] for call in pack.call_args_list]
    assert digest.call_count == 1
    assert len(packed) == len(set(packed)) > 0


def test_loading_reports_its_progress_and_writes_nothing_beside_the_model(folder):
    files, shares = sorted(folder.iterdir()), []
    backend().load(folder, load_architecture(folder), [stale_cache(32, 32, 2, 2)], 8, shares.append)
    assert shares == sorted(shares)
    assert shares[0] < 0.5 < shares[-1] == 1
    assert sorted(folder.iterdir()) == files


def test_tied_embeddings_are_stored_once(small, weight_cache):
    folder = small("qwen2", sharded=False)
    load_model(folder)
    (packed,) = weight_cache.glob("*.weights")
    assert packed.stat().st_size < (folder / "model.safetensors").stat().st_size + 1003 * 64


def test_an_interrupted_load_leaves_no_weights(folder, weight_cache):
    with mock.patch.object(Weight, "pack", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        load_model(folder)
    assert [path.suffix for path in weight_cache.iterdir()] == [".contents"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_wider_checkpoints_are_rounded_as_torch_rounds(folder, dtype):
    rewrite(folder, lambda tensors: {name: (t.float() * 1.0137).to(dtype) for name, t in tensors.items()})
    wide = logits(folder)
    rewrite(folder, lambda tensors: {name: t.bfloat16() for name, t in tensors.items()})
    assert_same_bits(wide, logits(folder))


def test_room_for_logits_costs_nothing_until_it_is_used(folder):
    before = psutil.Process().memory_info().rss
    model, _ = load_model(folder, max_tokens=250_000)  # 1 GB of logits
    model.forward([Span([1], 0, [[0]], 1)])
    assert psutil.Process().memory_info().rss - before < 100e6


def test_a_first_load_imports_no_torch(folder):
    script = "import sys, pathlib, support.native as h; h.load_model(pathlib.Path(sys.argv[1])); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, folder], cwd=Path(__file__).parents[2], text=True)
    assert "kvbaton_engine._native" in modules.split()
    assert "torch" not in modules.split()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda tensors: {name: t for name, t in tensors.items() if name != UP}, f"no tensor {UP}"),
        (lambda tensors: tensors | {UP: tensors[UP].T.contiguous()}, rf"{UP} .* shape \(64, 136\).*\(136, 64\)"),
        (lambda tensors: tensors | {UP: tensors[UP].to(torch.int8)}, f"{UP} .* is I8"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(folder, change, complaint):
    rewrite(folder, change)
    with pytest.raises(SetupError, match=complaint):
        load_model(folder)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[:100],
        lambda data: b"",
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
        lambda data: data.replace(b"data_offsets", b"data_offzets"),
    ],
)
def test_a_damaged_file_is_refused_by_name(folder, damage):
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SetupError, match=r"model\.safetensors is (truncated|not a safetensors)"):
        load_model(folder)


def test_missing_files_are_refused_by_name(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(SetupError, match=r"no model\.safetensors"):
        load_model(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {UP: "part-2.safetensors"}}))
    with pytest.raises(SetupError, match=r"part-2\.safetensors"):
        load_model(folder)


def test_an_index_can_add_files_to_the_single_one_and_is_ignored_if_it_omits_that(folder):
    save_file({"mtp.fc.weight": torch.ones(2)}, folder / "model_mtp.safetensors")
    for main, followed in (("model.safetensors", True), ("model-00001-of-00001.safetensors", False)):
        index = {"weight_map": {UP: main, "mtp.fc.weight": "model_mtp.safetensors"}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        checkpoint = Checkpoint(folder)
        assert (UP in checkpoint, "mtp.fc.weight" in checkpoint) == (True, followed)


def test_an_unwritable_cache_names_the_variable(folder, monkeypatch):
    monkeypatch.setenv("KVBATON_CACHE", str(folder / "config.json" / "cache"))
    with pytest.raises(SetupError, match="KVBATON_CACHE"):
        load_model(folder)


def test_a_cache_of_another_models_shape_is_refused(folder):
    with pytest.raises(ValueError, match="does not fit"):
        backend().load(folder, load_architecture(folder), [stale_cache(32, 32, 2, 1)], 8, lambda _: None)
