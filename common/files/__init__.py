"""Files on disks that fail: finding them, reading with retries, writing whole or not at all, and checksums."""

from common.files.digests import (
    Fingerprint,
    checksum,
    digest,
    digest_contents,
    fingerprint,
    read_tensors,
    write_tensors,
)
from common.files.disk import (
    append_line,
    atomic,
    can_write,
    check_keys,
    check_version,
    copy,
    discard,
    link,
    read_bytes,
    read_json,
    remove,
    resumed,
    retried,
    stage,
    write_json,
)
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
