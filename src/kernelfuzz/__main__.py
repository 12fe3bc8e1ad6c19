from kernelfuzz._cli import main

main(prog_name="kernelfuzz")
