from common.checkpoint.scripts import fingerprint  # noqa: F401  (where released examples look for it)
