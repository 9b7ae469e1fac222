import pytest

from gpud.config import load_settings
from gpud.errors import Invalid


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    (file := tmp_path / "gpud.toml").write_text('name = "file"\nmax_batch = 2\nmax_loads = 3\nworker = true\n')
    variables = {"GPUD_NAME": "variable", "GPUD_MAX_BATCH": "5", "GPUD_MAX_LOADS": "", "GPUD_WORKER": "false"}
    variables |= {"GPUD_URL": "for clients", "GPUD_TOKEN": "for clients", "GPUD_CONFIG": str(file), "MAX_LOADS": "9"}
    settings = load_settings(str(file), variables, {"name": "flag"})
    assert (settings.name, settings.max_batch, settings.max_loads, settings.worker) == ("flag", 5, 3, False)


def test_lists_and_maps_in_variables():
    settings = load_settings(None, {"GPUD_DEVICES": "cpu=4GiB, CUDA", "GPUD_LABELS": "rack=a, zone=b"}, {})
    assert (settings.budgets, settings.labels) == ({"cpu": 2**32, "cuda:0": None}, {"rack": "a", "zone": "b"})


@pytest.mark.parametrize(
    ("flags", "address", "guarded"),
    [
        ({}, ("127.0.0.1", 8620), False),
        ({"require_token": True}, ("127.0.0.1", 8620), True),
        ({"backends": {"x": {"command": ["engine", "{path}", "{port}"]}}}, ("127.0.0.1", 8620), True),
        ({"listen": "localhost:1"}, ("127.0.0.1", 1), False),
        ({"listen": "[::1]:1"}, ("::1", 1), False),
        ({"listen": "0.0.0.0:1"}, ("0.0.0.0", 1), True),
        ({"listen": "box.example:1"}, ("box.example", 1), True),
    ],
)
def test_only_loopback_goes_without_tokens(flags, address, guarded):
    settings = load_settings(None, {}, flags)
    assert (settings.address, settings.guarded) == (address, guarded)


@pytest.mark.parametrize(
    ("text", "variables", "cause"),
    [
        ("max_bach = 1", {}, "unknown setting `max_bach`; did you mean `max_batch`"),
        ("", {"GPUD_DEVICE": "cpu"}, "did you mean GPUD_DEVICES"),
        ("listen = ", {}, r"gpud.toml: .*line 1"),
        ("max_batch =\xa02", {}, "line 1.*no-break spaces"),
        ("max_batch = 0", {}, "max_batch"),
        ("", {"GPUD_REQUIRE_TOKEN": "maybe"}, "require_token"),
        ('listen = "8620"', {}, "not HOST:PORT"),
        ('listen = "host:99999"', {}, "not HOST:PORT"),
        ('devices = ["tpu"]', {}, "'tpu' is not a device"),
        ('devices = ["cuda", "cuda:0"]', {}, "cuda:0 is named twice"),
        ('coordinator = "r.invalid:1"\n[[coordinators]]\nurl = "http://r.invalid:1/"', {}, "is named twice"),
        ('devices = ["cpu=lots"]', {}, "devices: 'lots' is not a size"),
        ('weight_cache = "big"', {}, "weight_cache: 'big' is not a size"),
        ("", {"GPUD_LABELS": "rack:a"}, "GPUD_LABELS: 'rack:a' is not LABEL=VALUE"),
        ('join = "http://box:8620"\nworker = false', {}, "--no-worker"),
        ('backends.x.command = "engine {path} {port}"', {}, "Expected `array`, got `str`.*command"),
        ('backends.x.command = ["engine", "{path}"]', {}, "backends.x: the command needs the placeholder {port}"),
        ('backends.x.command = ["{path}", "{port}", "{gpu}"]', {}, "{gpu} is unknown; there are .*gpus"),
        ('backends.builtin.command = ["{path}", "{port}"]', {}, "builtin is one of gpud's own"),
        ('backends.x = {command = ["{path}{port}"], key_variable = "K", allow_env = ["K"]}', {}, "gpud sets K itself"),
        ('backends.x = {command = ["{path}{port}"], overhead = "some"}', {}, "backends.x.overhead: 'some'"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, variables, cause):
    (file := tmp_path / "gpud.toml").write_text(text + "\n")
    with pytest.raises(Invalid, match=cause):
        load_settings(str(file), variables, {})
