from longhist.jobs.cli import main

main(prog_name="longhist")
