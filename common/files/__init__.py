"""Files on disks that fail: finding them, reading with retries, writing whole or not at all, and checksums."""

from common.files.digests import Fingerprint, digest, digest_contents, fingerprint
from common.files.outputs import Output, check_new_folder, inputs_of, lock
from common.files.places import (
    cache_folder,
    cache_or_scratch,
    fetch,
    hub_ids,
    is_hub_id,
    is_pattern,
    is_stored,
    is_url,
    output_path,
)
from common.files.reading import check_keys, check_version, read_bytes, read_json, resumed, retried
from common.files.tensors import checksum, read_tensors, write_tensors
from common.files.writing import append_line, atomic, can_write, copy, discard, link, remove, stage, write_json
