import pytest

from scanshard import ScanshardError
from scanshard.pipelines.checks import check_config
from scanshard.support.config.file import read_config

BASE = "convert: {kind: dicom, source: scans}\n"


def config_of(tmp_path, text, encoding="utf-8"):
    (tmp_path / "my.yaml").write_bytes(text.encode(encoding))
    config = read_config(tmp_path / "my.yaml")
    check_config(config)
    return config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_values_keep_their_meaning_and_paths_start_at_the_file(tmp_path, encoding):
    text = (
        "convert:\r\n  kind: dicom\r\n  source: ../données\r\n  labels: l.csv\r\n  Label-Column: no\r\n  seed: 010\r\n"
        "train: {learning_rate: 1e-4, augment: no, window: [lung, [40, 400]], size: ~}\r\npredict:\r\n"
    )
    config = config_of(tmp_path, text, encoding)
    assert (config.name, config.output) == ("my", str(tmp_path / "runs/my"))
    assert (config.source, config.convert.labels) == (str(tmp_path.parent / "données"), str(tmp_path / "l.csv"))
    assert (config.convert.label_column, config.convert.seed) == ("no", 10)
    assert (config.train.learning_rate, config.train.augment, config.train.window) == (1e-4, False, "lung,40/400")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "trian: {}", "Did you mean 'train'"),
        (BASE + "train: {epoch: 3}", "train: Unknown option 'epoch'. Did you mean 'epochs'"),
        ("convert: {kind: dicom, sorce: x}", "Did you mean 'source'"),
        ("convert: {kind: dicom}", "'source' is missing"),
        ("convert: {kind: dicon, source: x}", "Did you mean 'dicom'"),
        (BASE + "train: {model: cn}", "Did you mean 'cnn'"),
        (BASE + "train: {window: lungs}", "Did you mean 'lung'"),
        (BASE + "predict: {split: valdation}", "Did you mean 'validation'"),
        (BASE + "train: {epochs: 0}", "epochs cannot be '0': it should be greater than 0"),
        (BASE + "train: {epochs: 1, epochs: 2}", "line 2: 'epochs' is set twice"),
        (BASE + "train: fast", "'train' should hold options"),
        (BASE + "output: scans/run", "inside the source"),
        (BASE + "format_version: 2\nnovel: 1", "format version 2.*Upgrade"),
        (BASE + "train:\n\tepochs: 1", "line 3.*indent with spaces"),
        (BASE + "name: &a [x]\noutput: [*a, *a]", "aliases"),
        ("convert: {kind: dicom, source: x, validation: 0.1, folds: 3}", "two ways to split"),
        ("convert: {kind: rsna, source: x, id_column: a}", "--id-column is for dicom.*not rsna"),
        ("", "is not a config"),
        pytest.param("#" * 2**21, "so it is no config", id="huge"),
        pytest.param("[" * 5000, "Correct the YAML", id="deep"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(ScanshardError, match=f"my.yaml.*{message}"):
        config_of(tmp_path, text)


def test_thousands_of_keys_are_each_looked_at_once(tmp_path, monkeypatch):
    looked_at = []
    monkeypatch.setattr("scanshard.support.config.file._option_name", lambda key: looked_at.append(key) or key)
    (tmp_path / "c.yaml").write_text("".join(f"key{number}: 1\n" for number in range(5000)))
    with pytest.raises(ScanshardError, match="Unknown key 'key0'"):
        read_config(tmp_path / "c.yaml")
    assert len(looked_at) <= 4 * 5000
