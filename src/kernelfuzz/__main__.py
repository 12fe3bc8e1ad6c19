from kernelfuzz._cli.main import main

main(prog_name="kernelfuzz")
