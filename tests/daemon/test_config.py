import pytest

from gpud.config import load_settings
from gpud.errors import Invalid


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    (file := tmp_path / "gpud.toml").write_text('name = "file"\nmax_batch = 2\nmax_loads = 3\nworker = true\n')
    variables = {"GPUD_NAME": "variable", "GPUD_MAX_BATCH": "5", "GPUD_MAX_LOADS": "", "GPUD_WORKER": "false"}
    variables |= {"GPUD_URL": "for clients", "GPUD_TOKEN": "for clients", "GPUD_CONFIG": str(file), "MAX_LOADS": "9"}
    settings = load_settings(str(file), variables, {"name": "flag"})
    assert (settings.name, settings.max_batch, settings.max_loads, settings.worker) == ("flag", 5, 3, False)


def test_other_spellings_with_one_plain_meaning(tmp_path):
    text = 'log_level = "INFO"\nlog_format = "JSON"\ndevices = "cpu=4GiB"\nlabels = {rack = 3}\nproxy_mode = "Tunnel"\n'
    (file := tmp_path / "gpud.toml").write_text(text)
    settings = load_settings(str(file), {"GPUD_REQUIRE_TOKEN": "Yes", "GPUD_LOCAL_WEIGHTS": "off"}, {})
    assert (settings.log_level, settings.log_format, settings.proxy_mode) == ("info", "json", "tunnel")
    assert (settings.budgets, settings.labels) == ({"cpu": 2**32}, {"rack": "3"})
    assert (settings.require_token, settings.local_weights) == (True, False)
    assert load_settings(None, {"GPUD_LOG_LEVEL": "WARN"}, {}).log_level == "warning"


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
        ("max_batch = 0", {}, "max_batch must be a whole number from 1 to 256, not 0"),
        ('log_level = "loud"', {}, "log_level must be one of debug, error, info, warning, not 'loud'"),
        ('name = "my box"', {}, "name must be a name of up to 128 letters, digits and"),
        ('backends.x = {command = ["x"], health = "up"}', {}, "backends.x.health must be a path .*, not 'up'"),
        ('backends.x = {command = ["x"], env = {A-B = ""}}', {}, "a key of backends.x.env must be a variable's name"),
        ('backends.x = {command = ["x"], allow_parameters = ["-a", "b"]}', {}, r"parameters\[1\] must be a flag"),
        ('backends.x.comand = ["x"]', {}, "unknown setting `backends.x.comand`; did you mean `command`"),
        ("[[coordinators]]", {}, r"coordinators\[0\].url is missing"),
        ("", {"GPUD_REQUIRE_TOKEN": "maybe"}, "require_token"),
        ('listen = "8620"', {}, "not HOST:PORT"),
        ('listen = "host:99999"', {}, "not HOST:PORT"),
        ('devices = ["tpu"]', {}, "'tpu' is not a device"),
        ('devices = ["cuda", "cuda:0"]', {}, "cuda:0 is named twice"),
        ('coordinator = "r.invalid:1"\n[[coordinators]]\nurl = "http://r.invalid:1/"', {}, "is named twice"),
        ('devices = ["cpu=lots"]', {}, "devices: 'lots' is not a size"),
        ('weight_cache = "big"', {}, "weight_cache: 'big' is not a size"),
        ("", {"GPUD_LABELS": "rack:a"}, "GPUD_LABELS: 'rack:a' is not LABEL=VALUE"),
        ('join = "box.invalid"\netcd = "e.invalid"', {}, "only controllers speak to etcd"),
        ('join = " , "', {}, "names no controller"),
        ("", {"GPUD_ETCD": "e.invalid:2379,http://root:secret@e.invalid"}, "etcd: each URL must be like"),
        ('etcd = "e.invalid:2379"\netcd_ca = "ca.pem"', {}, "each URL must start with https://"),
        ('etcd = "https://e.invalid"\netcd_key = "k.pem"', {}, "etcd_key needs etcd_cert"),
        ('join = "http://box:8620"\nworker = false', {}, "--no-worker"),
        ('backends.x.command = "engine {path} {port}"', {}, r"backends.x.command must be a list in \[brackets\]"),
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
