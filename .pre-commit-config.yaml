# The same checks, at the same versions, as `.ci/run`.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: scripts/tox -q -e lint
        language: script
        files: \.(py|toml)$
        pass_filenames: false
