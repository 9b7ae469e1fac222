"""A chat template is a stranger's program."""

import gc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gpud.engine.text.template import PROCESSES, Template
from gpud.errors import Invalid, Unavailable
from tests.support.daemons import wait_for

LOOP = "{% for _ in range(99999) %}"


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (LOOP * 3 + "{% endfor %}" * 3, "took more than 0.5 s"),
        ("{{ 9 ** (9 ** 9 * bad) > 0 }}", "took more than"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}", "took more than"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'x' * 10**10 }}", "out of memory"),
        ("{{ 'x'.center(10**9) }}", "out of memory"),
        ("{{ [bad] * 10**9 }}", "out of memory"),
        ("{% set line = 'x' * 10**6 * bad %}" + LOOP + "{{ line }}{% endfor %}", "wrote more than"),
        ("{{ raise_exception('no' * 10**6 * bad) }}", "refuses these messages: nono"),
        ("{{ '\\ud800' * bad }}", "surrogates"),
    ],
    ids=lambda value: value[:24],
)
def test_a_template_is_stopped_and_then_serves_again(bad, cause):
    template = Template("{% if bad %}" + bad + "{% endif %}fine", seconds=0.5)
    with pytest.raises(Invalid, match=cause) as error:
        template.render({"bad": 1})
    assert len(str(error.value)) < 1100
    assert template.render({"bad": 0}) == "fine"


def test_compiling_is_bounded_too():
    with pytest.raises(Invalid, match="took more than"):
        Template("{{ 9 ** (9 ** 9) }}", seconds=0.5).reads("tools")


def test_one_process_serves_a_template_comes_back_and_goes_with_it():
    others, template = set(psutil.Process().children()), Template("{{ a }}\n")
    assert [template.render({"a": "é\n" * n}) for n in (1, 10**6)] == ["é\n", "é\n" * 10**6]
    (first,) = set(psutil.Process().children()) - others
    first.kill()
    wait_for(lambda: first.status() == psutil.STATUS_ZOMBIE)
    assert template.render({"a": "b"}) == "b" and template.reads("a") and not template.reads("tools")
    (second,) = set(psutil.Process().children()) - others
    del template
    gc.collect()
    assert not second.is_running()


def test_one_callers_slow_prompts_take_one_process_and_do_not_hold_up_anothers():
    others = set(psutil.Process().children())
    template = Template("{% if slow %}" + LOOP * 3 + "{% endfor %}" * 3 + "{% endif %}fine", seconds=600)

    def processes():
        return set(psutil.Process().children()) - others

    assert template.render({}, "hog") == "fine"
    (hogs,) = processes()
    idle_time = hogs.cpu_times().user
    with ThreadPoolExecutor(PROCESSES + 1) as pool:
        try:
            slow = pool.submit(template.render, {"slow": True}, "hog")
            wait_for(lambda: hogs.cpu_times().user > idle_time + 0.02)
            queued = [pool.submit(template.render, {}, "hog") for _ in range(PROCESSES)]
            assert template.render({}, "other") == "fine"
            assert len(processes()) == 2 and not any(future.done() for future in [slow, *queued])
        finally:
            hogs.kill()
    assert isinstance(slow.exception(), Unavailable) and {future.result() for future in queued} == {"fine"}
