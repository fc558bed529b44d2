import logging

import pytest

import kvconnector as kvc
from kvconnector.backend import printable
from kvconnector.settings import EnvSettings, Settings
from tests.support import Engine


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4GB", 4 << 30),
        ("4 gib", 4 << 30),
        ("512m", 512 << 20),
        (" 16 MB ", 16 << 20),
        ("1.5T", 3 << 39),
        ("1tb", 1 << 40),
        ("0", 0),
        ("4096", 4096),
        ("", None),
        ("  ", None),
    ],
)
def test_sizes_are_taken_as_people_type_them(monkeypatch, text, size):
    monkeypatch.setenv("KVC_DRAM_SIZE", text)
    assert Settings.load().dram_size == size


@pytest.mark.parametrize(
    ("text", "value"),
    [(text, True) for text in ("true", "Yes", " ON ", "1", "2", "-1", "", " ")]
    + [(text, False) for text in ("false", "False", "no", " off ", "0")],
)
def test_switches_are_taken_as_people_type_them(monkeypatch, text, value):
    monkeypatch.setenv("KVC_CACHE_OUTPUT", text)
    assert Settings.load().cache_output is value


@pytest.mark.parametrize(
    ("variable", "text", "accepted"),
    [
        ("KVC_DRAM_SIZE", "-5", "4GB"),
        ("KVC_DISK_SIZE", "50%", "4GB"),
        ("KVC_DISK_SIZE", "1,5G", "4GB"),
        ("KVC_DISK_SIZE", "1.5", "4GB"),
        ("KVC_DISK_SIZE", "99999999T", "4GB"),
        ("KVC_CACHE_OUTPUT", "maybe", "true, yes, on"),
        ("KVC_TIMEOUT", "0", "greater than 0"),
        ("KVC_TIMEOUT", "nan", "finite|less than"),
        ("KVC_THREADS", "many", "integer"),
        ("KVC_ROLE", "both", "prefill"),
        ("KVC_BACKEND", "local,,x", "local,mooncake"),
        ("KVC_BACKEND", "local,Local", "different"),
    ],
)
def test_a_bad_value_names_the_variable_the_value_and_what_is_accepted(monkeypatch, variable, text, accepted):
    monkeypatch.setenv(variable, text)
    with pytest.raises(kvc.ConfigError, match=accepted) as raised:
        Engine().connect()
    assert f"{variable}={text!r}" in str(raised.value)


def test_arguments_beat_the_environment_which_beats_the_file(monkeypatch, tmp_path):
    path = tmp_path / "settings.env"
    lines = ["# saved on Windows", "KVC_NAMESPACE=file", 'KVC_TIMEOUT = "3"', "export KVC_DP_ID=4", "KVC_ROLE=Decode"]
    path.write_text("\r\n".join(lines), encoding="utf-8-sig")
    for name, value in {"ENV_FILE": str(path), "NAMESPACE": "environment", "TIMEOUT": "5", "DP_ID": " "}.items():
        monkeypatch.setenv(f"KVC_{name}", value)
    settings = Settings.load(namespace="argument")
    assert (settings.namespace, settings.timeout, settings.dp_id, settings.role) == ("argument", 5, 4, "decode")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b"#" * (1 << 20) + b"\n", "1 MiB"),
        ("KVC_DP_ID=1".encode("utf-16"), "UTF-8"),
        (b"KVC_DP_ID=1\n\nKVC_TIMEOUT: 5\n", "line 3"),
    ],
    ids=["missing", "huge", "utf-16", "yaml"],
)
def test_a_bad_settings_file_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "bad.env").write_bytes(content)
    with pytest.raises(kvc.ConfigError, match=f"KVC_ENV_FILE.*bad.env.*{message}"):
        Settings.load(env_file=tmp_path / "bad.env")


def test_an_unknown_variable_gets_one_warning_with_the_nearest_name(monkeypatch, caplog):
    monkeypatch.setenv("KVC_DRAM_SIZ", "1g")
    with caplog.at_level(logging.WARNING):
        Settings.load()
        Settings.load()
    assert caplog.messages == ["KVC_DRAM_SIZ is not a setting and is ignored; the nearest is KVC_DRAM_SIZE"]


def test_an_unknown_argument_is_refused():
    with pytest.raises(kvc.ConfigError, match="nearest is timeout"):
        Engine().connect(time_out=3)


def test_a_backends_name_takes_any_case_and_an_unknown_one_lists_the_rest():
    with Engine().connect(backend=" LOCAL ") as connector:
        assert connector.settings.backend == "local"
    with pytest.raises(kvc.ConfigError, match=r"'lokal'.*local"):
        Engine().connect(backend="lokal")


def test_passwords_and_control_characters_stay_out_of_messages():
    text = printable("redis://user:p@ss/w0rd@host:1/0 then http://h/?password=hunter2&x=1 \x1b[2J\n")
    assert text == r"redis://user:***@host:1/0 then http://h/?password=***&x=1 \x1b[2J\n"


def test_a_plugins_field_may_default_to_empty_text(monkeypatch):
    class Own(EnvSettings):
        own_label: str = ""

    assert Own.load().own_label == ""
    monkeypatch.setenv("OWN_LABEL", " blue ")
    assert Own.load().own_label == "blue"


@pytest.mark.parametrize("quote", ["", "'", '"'])
def test_a_value_in_the_env_file_is_never_expanded(tmp_path, monkeypatch, quote):
    monkeypatch.setenv("x", "expanded")
    doubling = "".join(f"A{n + 1}=${{A{n}}}${{A{n}}}\n" for n in range(200))
    (tmp_path / "env").write_text(f"A0=a\n{doubling}KVC_NAMESPACE={quote}team${{x}}$x{quote}\n")
    assert Settings.load(tmp_path / "env").namespace == "team${x}$x"
