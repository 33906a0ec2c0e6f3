from project import day, event

DAY_2 = ["--from", "2026-01-02", "--to", "2026-01-02"]


def test_corrected_file_replaces_what_it_delivered_and_a_dry_run_foretells_it(project):
    wrong = [event("1", 1.1, "right"), event("1", 1.2, "wrong"), event("bot", 1.3), event("shared", 1.4)]
    project.log("2.csv", wrong)
    project.log("5.csv", [event("other", 4), event("shared", 1.4)])
    project.load()
    project.serve("--cutoff", day(9))
    before = project.store.get("puid:1")

    project.log("2.csv", [event("1", 1.1, "right"), event("1", 1.2, "mended")])
    assert project.run("status")["sources"]["log"]["changed_files"] == ["logs/2.csv"]
    files = sorted(project.folder.rglob("*.*"))
    rehearsal = project.run("backfill", *DAY_2, "--dry-run")
    assert (rehearsal["events_added"], rehearsal["events_dropped"], rehearsal["users_affected"]) == (1, 2, 2)
    assert sorted(project.folder.rglob("*.*")) == files

    project.load()
    assert sorted(project.items("puid:1")) == ["mended", "right", "wrong"]  # ingest only adds
    report = project.run("backfill", *DAY_2, "--cutoff", day(9))
    assert (report["replaced"], report["encoded"]) == (["logs/2.csv"], 1)
    assert project.items("puid:1") == ["right", "mended"]
    assert (project.store.get("puid:1").vector != before.vector).any()
    assert project.store.get("puid:bot") is None
    assert project.store.get("puid:shared") is not None  # another file also delivered that event
    assert project.run("backfill", *DAY_2)["encoded"] == 0

    project.log("2.csv", wrong)
    project.run("backfill", *DAY_2)
    assert (project.store.get("puid:1").vector @ before.vector) > 0.999 * (before.vector @ before.vector)


def test_corrected_mapping_replaces_only_the_files_of_those_days(project):
    for number in (1, 2, 3):
        project.log(f"{number}.csv", [event("1", number - 0.5, "a")])
    project.load()
    project.serve("--cutoff", day(1))
    project.configure('[sources.log]\npath = "logs"\ncolumns = { item_id = "upper(item_id)" }')
    assert project.load()["rows"] == 0
    assert project.run("backfill", *DAY_2)["encoded"] == 1  # though the change is later than the stored cutoff
    assert project.items("puid:1") == ["a", "A", "a"]


def test_removed_file_or_reused_path_loses_nothing_until_it_is_retracted(project):
    project.log("removed.csv", [event("1", 1.1, "removed")])
    project.log("latest.csv", [event("2", 1 + hour / 24, "old") for hour in range(24)])
    project.load()
    (project.folder / "logs/removed.csv").unlink()
    project.log("latest.csv", [event("2", 1.9, "late"), *(event("2", 2 + hour / 24, "new") for hour in range(24))])
    assert project.run("backfill", *DAY_2)["reused_paths"] == ["logs/latest.csv"]
    assert (len(project.items("puid:1")), len(project.items("puid:2"))) == (1, 49)

    assert "matches no file" in project.fail("backfill", *DAY_2, "--retract", "typo*", exit_code=2)
    assert project.run("backfill", *DAY_2, "--retract", project.folder / "logs/l*.csv")["retracted"] == [
        "logs/latest.csv"
    ]
    project.load()
    assert (project.items("puid:1"), project.items("puid:2")) == (["removed"], ["new"] * 24)


def test_retraction_keeps_to_its_days_until_a_later_backfill_of_them(project):
    project.log("1.csv", [event("1", 0.5, "first")])
    project.log("2.csv", [event("1", 1.5, "second")])
    project.log("3.csv", [event("1", 1.9, "straggler"), event("1", 2.5, "third")])
    project.load()
    for _ in range(2):
        project.run("backfill", *DAY_2, "--retract", "*.csv")
        assert project.load()["rows"] == 0
        assert project.items("puid:1") == ["first", "third"]
    assert "no file with events of 2026-01-02" in project.fail("backfill", *DAY_2, "--retract", "1.csv", exit_code=2)
    assert project.run("backfill", "--from", "2026-01-03", "--to", "2026-01-03")["restored"] == []
    assert project.items("puid:1") == ["first", "third"]

    assert project.run("backfill", *DAY_2)["restored"] == ["logs/2.csv", "logs/3.csv"]
    assert project.items("puid:1") == ["first", "second", "straggler", "third"]
    assert project.run("status")["sources"]["log"]["changed_files"] == []


def test_days_with_no_logs_fail_and_an_old_file_is_no_sign_of_life(project):
    project.log("2.csv", [event("1", 1.5)])
    project.log("5.csv", [event("1", 4.5)])
    project.load()
    assert project.run("backfill", *DAY_2)["files"] == 0
    for first, last, message in [("03", "04", "run from 2026-01-02 to 2026-01-05"), ("05", "02", "is after --to")]:
        assert message in project.fail("backfill", "--from", f"2026-01-{first}", "--to", f"2026-01-{last}", exit_code=2)

    last_arrival = project.run("status")["sources"]["log"]["newest_file_read_at"]
    project.log("2.csv", [event("1", 1.5, "mended")])
    project.load()
    project.log("found later.csv", [event("2", 1.5)])
    assert project.run("backfill", *DAY_2)["replaced"] == ["logs/2.csv"]
    assert project.run("status")["sources"]["log"]["newest_file_read_at"] == last_arrival

    (project.folder / "logs/5.csv").unlink()
    assert "logs/5.csv did" in project.fail("backfill", "--from", "2026-01-05", "--to", "2026-01-05", exit_code=2)
