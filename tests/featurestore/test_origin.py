from published import CUTOFF

from longhist.featurestore import Commit, Erasure, Origin, digest


def test_each_table_keeps_its_latest_commit_whatever_order_jobs_report_in(writer):
    writer.origin.advance(Origin(["old"], {"rollout": Commit(5, "a"), "vectors": Commit(1, "b")}))
    writer.origin.advance(Origin(["new"], {"rollout": Commit(4, "c"), "erasures": Commit(0, "d")}))
    latest = {"rollout": Commit(5, "a"), "vectors": Commit(1, "b"), "erasures": Commit(0, "d")}
    assert writer.origin.read() == Origin(["new"], latest)


def test_damaged_origin_is_replaced(writer, raw):
    raw.set("longhist:{warehouse}:origin", "{")
    assert writer.origin.read() is None
    writer.origin.advance(origin := Origin(["here"], {}))
    assert writer.origin.read() == origin


def test_every_erasure_comes_back_to_the_microsecond_even_from_a_full_redis(writer, raw):
    erasures = [Erasure(digest(f"puid:{number}"), 2**32 - 1 - number, CUTOFF + number) for number in range(2500)]
    raw.config_set("maxmemory", 1)
    try:
        writer.origin.add_erasures(erasures)
        writer.origin.add_erasures([erasures[0]._replace(erased_at=CUTOFF - 1)])
        assert list(writer.origin.erasures()) == erasures
    finally:
        raw.config_set("maxmemory", 0)
