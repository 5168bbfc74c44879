from evalviz.cli import main

main(prog_name="evalviz")
