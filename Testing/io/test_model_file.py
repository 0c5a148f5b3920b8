"""Saving and loading `.shapemc` files, including damaged and inconsistent ones."""

import io
import json
from dataclasses import fields, replace
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import numpy as np
import pytest

from shapemc import InputError, Model, load
from shapemc.io import model_file
from shapemc.models.domain import Domain, Structure


@pytest.fixture
def model():
    rng = np.random.default_rng(0)
    mean, positions, atlas = rng.normal(size=(3, 4, 3))
    domain = Domain(
        faces=np.array([[0, 1, 2], [1, 3, 2]]),
        parts=np.arange(4),
        positions=positions,
        atlas=atlas,
        structures=(Structure("肺", start=0, stop=4, labels=(4, 5)),),
    )
    basis, _ = np.linalg.qr(rng.normal(size=(12, 2)))
    return Model(
        mean=mean,
        basis=basis.astype(np.float32),
        variances=np.array([2.0, 1 / 3]),
        noise=0.1,
        domain=domain,
        align="rigid",
        scores=rng.normal(size=(5, 2)),
        settings={"seed": 0},
    )


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "größe.shapemc")
    return tmp_path / "größe.shapemc"


def assert_same(first, second):
    """Check that two models, or two domains, have equal fields."""
    for field in fields(first):
        value = getattr(first, field.name)
        other_value = getattr(second, field.name)
        if isinstance(value, Domain):
            assert_same(value, other_value)
        elif isinstance(value, np.ndarray):
            np.testing.assert_array_equal(value, other_value, strict=True)
        else:
            assert value == other_value


def rewrite(path, changes, compression=ZIP_STORED):
    """Replace entries of the archive by the contents in `changes`. None removes an entry."""
    with ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()} | changes
    with ZipFile(path, "w", compression) as archive:
        for name, content in entries.items():
            if content is not None:
                archive.writestr(name, content)


def npy_bytes(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def test_a_saved_model_is_loaded_exactly(model, path):
    assert_same(load(path), model)
    minimal = Model(model.mean, model.basis, model.variances)
    minimal.save(path)
    assert_same(load(path), minimal)


def test_numpy_alone_reads_the_arrays(model, path):
    with np.load(path) as arrays:
        assert np.array_equal(arrays["basis"], model.basis)


def test_equal_models_give_equal_bytes(model, path, tmp_path):
    replace(load(path), basis=np.asfortranarray(model.basis)).save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_an_invalid_model_does_not_overwrite_a_file(model, path):
    with pytest.raises(InputError, match="mean is not finite"):
        replace(model, mean=model.mean * np.nan).save(path)
    assert_same(load(path), model)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match="absent"):
        load(tmp_path / "absent")


def test_a_truncated_file_is_refused(path):
    content = path.read_bytes()
    for length in range(0, len(content), 41):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match="größe"):
            load(path)


def test_a_changed_byte_is_refused_or_leaves_the_model_unchanged(model, path):
    content = path.read_bytes()
    for offset in range(0, len(content), 3):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 0x55]) + content[offset + 1 :])
        try:
            loaded = load(path)
        except InputError:
            continue
        assert_same(loaded, model)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"faces.npy": None}, "faces"),
        ({"faces.npy": npy_bytes([[0, 1, 4]])}, "do not exist"),
        ({"basis.npy": npy_bytes(np.zeros((11, 2)))}, "basis does not match"),
        ({"variances.npy": npy_bytes([1.0, 2.0])}, "sorted"),
        ({"mean.npy": npy_bytes(np.array([{}]))}, "mean"),
        ({"mean.npy": npy_bytes(np.zeros((4, 3))).replace(b"(4, 3), }" + b" " * 10, b"(40000000000, 3), }")}, "length"),
        ({"model.json": "[]"}, "Cannot read"),
        ({"model.json": json.dumps({"format": "shapemc", "version": 2})}, "Update ShapeMC"),
    ],
)
def test_an_inconsistent_file_is_refused_with_its_cause(path, changes, cause):
    rewrite(path, changes)
    with pytest.raises(InputError, match=cause):
        load(path)


def test_a_compressed_archive_is_refused(path):
    rewrite(path, {"basis.npy": npy_bytes(np.zeros((500_000, 2)))}, ZIP_DEFLATED)
    with pytest.raises(InputError, match="compressed"):
        load(path)


def test_the_size_limit_applies_to_loading_and_to_saving(model, path, monkeypatch):
    assert model_file.MAX_BYTES > 3_000_000 * 200 * 8
    monkeypatch.setattr(model_file, "MAX_BYTES", 100)
    monkeypatch.setattr(model_file, "MAX_HEADER_BYTES", 1000)
    for action in (load, model.save):
        with pytest.raises(InputError, match="GB"):
            action(path)
