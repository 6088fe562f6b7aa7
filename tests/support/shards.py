"""Token shards, written and read with numpy from their documented layout."""

import hashlib
import json
from pathlib import Path

import numpy as np

NO_TARGET = -100


def record_files(records):
    import xxhash  # Only a host that has TRL needs it, and has it.

    ends = np.cumsum([len(record) for record in records]).tolist()
    index = [
        (row, ends[row], xxhash.xxh3_128_intdigest(record) >> 64 ^ row) for row, record in enumerate(records)
    ]
    return {
        "records.bin": np.frombuffer(b"".join(records), np.uint8),
        "record_index.bin": np.array(index, "<u8"),
    }


def write_shards(folder, rows, id_bytes=4):
    """Each row is a dict of `ids`, `targets` (already shifted), `document_lengths` and perhaps a `record`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    word = np.dtype(f"<u{id_bytes}")
    ids = np.concatenate([np.asarray(row["ids"], np.int64) for row in rows])
    targets = np.concatenate([np.asarray(row["targets"], np.int64) for row in rows])
    stored_targets = np.where(targets == NO_TARGET, np.iinfo(word).max, targets)
    lengths = np.array([len(row["ids"]) for row in rows])
    token_ends = lengths.cumsum()
    document_ends = np.cumsum([len(row["document_lengths"]) for row in rows])
    sums = np.add.reduceat(ids + stored_targets, token_ends - lengths)
    files = {
        "ids.bin": ids.astype(word),
        "targets.bin": stored_targets.astype(word),
        "documents.bin": np.concatenate([row["document_lengths"] for row in rows]).astype("<i4"),
        "rows.bin": np.stack([token_ends, document_ends, sums], axis=1).astype("<u8"),
    }
    if has_records := "record" in rows[0]:
        files |= record_files([row["record"].encode() for row in rows])
    digest = hashlib.sha256()
    for name, values in files.items():
        values.tofile(folder / name)
        digest.update(values.tobytes())
    manifest = {
        "format": "braise-token-shards",
        "version": 3 if has_records else 1,
        "id_bytes": id_bytes,
        "rows": len(rows),
        "tokens": int(token_ends[-1]),
        "documents": int(document_ends[-1]),
        "longest_row": int(lengths.max()),
        "largest_id": int(max(ids.max(), targets.max())),
        "fingerprint": digest.hexdigest(),
    }
    (folder / "shards.json").write_text(json.dumps(manifest))
    return folder


def read_shards(folder):
    folder = Path(folder)
    word = np.dtype(f"<u{json.loads((folder / 'shards.json').read_text())['id_bytes']}")
    ids = np.fromfile(folder / "ids.bin", word)
    targets = np.fromfile(folder / "targets.bin", word).astype(np.int64)
    targets[targets == np.iinfo(word).max] = NO_TARGET
    documents = np.fromfile(folder / "documents.bin", "<i4")
    rows, token, document = [], 0, 0
    for token_end, document_end, _ in np.fromfile(folder / "rows.bin", "<u8").reshape(-1, 3).tolist():
        rows.append(
            {
                "ids": ids[token:token_end].tolist(),
                "targets": targets[token:token_end].tolist(),
                "document_lengths": documents[document:document_end].tolist(),
            }
        )
        token, document = token_end, document_end
    return rows
