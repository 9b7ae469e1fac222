from gpud.engine.pages import STALE_SECONDS, PageLease, Pages


def keys(name, count):
    return [f"{name} {number}".encode() for number in range(count)]


def use(pages, name, count, caller=""):
    """Leaves a prefix of so many pages in the cache, and returns them."""
    lease = PageLease(caller)
    pages.grow(lease, count)
    pages.publish(lease, keys(name, count))
    taken = list(lease.pages)
    pages.release(lease)
    return taken


def test_pages_forget_the_oldest_prefix_from_its_end():
    pages = Pages(4)
    use(pages, "old", 2), use(pages, "new", 2)
    assert pages.free == 4
    pages.grow(PageLease(""), 1)
    old, new = PageLease(""), PageLease("")
    pages.reuse(old, keys("old", 2)), pages.reuse(new, keys("new", 2))
    assert (len(old.pages), len(new.pages), pages.free, pages.held_by("")) == (1, 2, 0, 4)


def test_finished_prompts_keep_only_so_many_pages():
    pages = Pages(100, idle=4)
    touched = {page for name in range(20) for page in use(pages, name, 2)}
    assert len(touched) == 4 + 2 and len(pages.find(keys(19, 2))) == 2


def test_a_caller_cannot_flush_anothers_share_until_that_is_stale():
    now = 0
    pages = Pages(20, clock=lambda: now)
    use(pages, "kept", 16, "quiet")
    for name in range(50):
        use(pages, name, 4, "busy")
    assert len(pages.find(keys("kept", 16))) in (9, 10)
    now = STALE_SECONDS + 1
    for name in range(50, 60):
        use(pages, name, 4, "busy")
    assert not pages.find(keys("kept", 16))
