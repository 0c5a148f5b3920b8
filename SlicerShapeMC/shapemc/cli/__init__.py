"""The command line. Each command reads its options, calls a public function of `shapemc`, and prints the result.

`shapemc` imports a function's module only when the function is first used, so `--help` loads no heavy library.
"""
