# The hooks run the tools of the active environment (the extra `dev`), so they agree with .ci/run.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --force-exclude --fix
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, pyi]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^pytest_devmem/.*\.pyi?$
        pass_filenames: false
      - id: lint-imports
        name: order of imports
        entry: lint-imports
        language: system
        files: ^pytest_devmem/.*\.py$
        pass_filenames: false
