import pytest
from msgspec.structs import replace

from gpud.control.models.catalog import Catalog
from gpud.control.reader import RecordReader
from gpud.errors import Invalid
from gpud.protocol.records import HIDDEN, ModelChange, NewModel
from gpud.protocol.wire import BackendSpec
from tests.support.simulation import Pool


def test_the_mark_for_a_hidden_value_keeps_one_and_never_becomes_one():
    pool = Pool(require_token=True)
    worker, catalog = pool.store.workers.named(pool.join(3).name), Catalog(pool.state)
    specs = {"fake": BackendSpec(allow_env=("A", "B"))}
    with pool.store.transaction():
        pool.store.workers.change(worker, info=replace(worker.info, backends=specs))
    with pytest.raises(Invalid, match="has none for A"):
        catalog.create(NewModel(source="org/m", backend="fake", env={"A": HIDDEN}))
    catalog.create(NewModel(source="org/m", backend="fake", env={"A": "one"}))
    with pytest.raises(Invalid, match="has none for B"):
        catalog.change("m", ModelChange(env={"A": HIDDEN, "B": HIDDEN}))
    catalog.change("m", ModelChange(env={"A": HIDDEN, "B": "two"}))
    assert pool.store.models.named("m").env == {"A": "one", "B": "two"}


def test_a_deploy_is_answered_also_if_its_download_has_deleted_the_model_already():
    pool = Pool()
    row = Catalog(pool.state).create(NewModel(source="org/m"))
    with pool.store.transaction():
        pool.store.models.remove(row)
    shown = RecordReader(pool.state, None, None, lambda world: None).new_model(row)
    assert (shown.id, shown.name, shown.state) == (row.id, "m", "loading")
