"""Lists the commands."""

import ast
from pathlib import Path

COMMANDS = {
    "sample": "sample.py", "eval_fid": "eval_fid.py", "inspect": "inspect.py", "compare": "compare.py",
    "convert": "convert/__main__.py", "export": "export/__main__.py", "caches": "caches.py",
}  # fmt: skip

if __name__ == "__main__":
    for name, file in COMMANDS.items():  # each file is only parsed, since importing it takes seconds
        summary = ast.get_docstring(ast.parse((Path(__file__).parent / file).read_bytes())) or ""
        print(f"python -m common.{name}\n    {summary.splitlines()[0]}")
    print("Each takes --help, as do train_dit.py, train_tae.py, train_speedup.py and train_get.py.")
