from gpud.cli import main

main(prog_name="gpud")
