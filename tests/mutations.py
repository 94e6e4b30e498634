"""Ways to damage a valid input. Each takes a seeded ``Random`` and bytes, and returns bytes."""

import gzip
import io
import json
import re
import struct
import tomllib
import zipfile
import zlib
from contextlib import suppress

import tomli_w

WORDS = [0, 1, 2, 8, 14, 15, 127, 255, 256, 2**15 - 1, 2**16 - 1, 2**27, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
NUMBERS = [*WORDS, -1, 3, 50, 100, 1_024, 2_000, 10**400, 0.5, 1e-320, 1e308, float("nan"), float("inf")]
TEXTS = ["", " ", "\0", "\n", "..", "/", "nan", "-inf", "1e999", "²", "٣", "\x1b[2J", "'", '"', "#", "none", "linear"]
VALUES = [*NUMBERS, *TEXTS, None, True, False, [], {}, [[]], [None], [{}], {"": {}}, {"name": []}, "0" * 20_000 + "x"]
TOKENS = [*(str(value).encode() for value in (*NUMBERS, *TEXTS)), *(bytes([mark]) for mark in b",;\t|\r[]{}()<>=.\xff")]


def of_bytes(random, data):
    """Overwrite, insert, cut or repeat. Half of the edits fall near the start, where headers are."""
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 4])):
        at = random.randint(0, random.choice([len(data), min(len(data), 400)]))
        span = slice(at, at + random.choice([1, 1, 2, 4, 16, 200]))
        match random.randrange(9):
            case 0 | 1:
                data[at : at + 1] = random.randbytes(1)
            case 2 | 3 | 4:
                size = random.choice([1, 2, 4, 8])
                at -= at % size
                data[at : at + size] = (random.choice(WORDS) % 256**size).to_bytes(size, "little")
            case 5:
                data[span] = random.choice(TOKENS)
            case 6:
                del data[span]
            case 7:
                data[span] *= random.choice([2, 10, 40_000 // max(len(data[span]), 1)])
            case 8:
                del data[at:]
    return bytes(data)


def of_text(random, data):
    """Replace or repeat whole words and lines, which reaches deeper into a text than single bytes do."""
    parts = re.split(random.choice([rb"([\w.+-]+)", rb"([\w.+-]+)", rb"(\n)"]), data)
    for _ in range(random.choice([1, 1, 2, 5])):
        at = random.randrange(len(parts))
        parts[at] = random.choice([random.choice(TOKENS), random.choice(parts), parts[at] * 2, b""])
    return b"".join(parts) if random.random() < 0.7 else of_bytes(random, data)


def of_tree(random, tree):
    """Replace, drop or repeat one value somewhere in nested lists, tables and embedded JSON."""
    if isinstance(tree, str) and tree.startswith("{"):
        with suppress(ValueError):
            return json.dumps(of_tree(random, json.loads(tree)))
    if not (isinstance(tree, dict | list) and tree) or random.random() < 0.08:
        return random.choice(NUMBERS if isinstance(tree, int | float) and random.random() < 0.6 else VALUES)
    tree = tree.copy()
    keys = list(tree) if isinstance(tree, dict) else range(len(tree))
    key = random.choices(keys, [len(str(tree[key])) ** 0.5 + 1 for key in keys])[0]
    match random.randrange(14):
        case 0:
            del tree[key]
        case 1:
            tree[key] = tree[random.choice(keys)]
        case 2 if isinstance(tree, list):
            tree += tree
        case _:
            tree[key] = of_tree(random, tree[key])
    return tree


def of_json(random, data):
    if random.random() < 0.15:
        return of_text(random, data)
    tree = of_tree(random, json.loads(data))
    return json.dumps(of_tree(random, tree) if random.random() < 0.3 else tree, indent=1).encode()


def of_toml(random, data):
    if random.random() < 0.85:
        with suppress(TypeError, AttributeError):  # TOML has no null, and its top is a table.
            return tomli_w.dumps(of_tree(random, tomllib.loads(data.decode()))).encode()
    return of_text(random, data)


def of_gzip(random, data):
    return (
        gzip.compress(of_bytes(random, gzip.decompress(data)), 1) if random.random() < 0.7 else of_bytes(random, data)
    )


def with_member(data, name, change):
    """Return a zip archive in which ``change`` has rewritten one member."""
    with (
        zipfile.ZipFile(io.BytesIO(data)) as old,
        zipfile.ZipFile(new := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as out,
    ):
        for member in old.namelist():
            out.writestr(member, change(old.read(member)) if member == name else old.read(member))
    return new.getvalue()


def of_zip(random, data):
    if random.random() < 0.3:
        return of_bytes(random, data)
    names = zipfile.ZipFile(io.BytesIO(data)).namelist()
    name = random.choice(names + [name for name in names if "sheet" in name] * 4)
    return with_member(data, name, lambda member: of_text(random, member))


def deflated_mat(data):
    """Compress all of a MAT 5 file's variables as one element."""
    packed = zlib.compress(data[128:], 1)
    return data[:128] + struct.pack("<II", 15, len(packed)) + packed


def of_mat(random, data):
    damaged = data[:120] + of_bytes(random, data[120:])
    return deflated_mat(damaged) if random.random() < 0.4 else damaged


def with_header(data, change):
    """Return a safetensors file in which ``change`` has rewritten the JSON header."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = change(data[8:end])
    return len(header).to_bytes(8, "little") + header + data[end:]


def of_safetensors(random, data):
    if random.random() < 0.2:
        return of_bytes(random, data)
    if random.random() < 0.3:  # Names, types and shapes that still add up.
        old, new = random.choice(
            [(b"F32", b"I32"), (b"F64", b"C64"), (b"weights", b"w"), (b"losses", b"0"), (b"0/", b"")]
        )
        return with_header(data, lambda header: header.replace(old, new, random.randint(1, 3)))
    return with_header(data, lambda header: of_json(random, header))


def of_protobuf(kind):
    """Return the mutation that clears or sets one field of this kind of message, at any depth."""

    def change(random, message):
        present = [field for field, _ in message.ListFields()]
        field = random.choice(present * 4 + list(message.DESCRIPTOR.fields))
        value = getattr(message, field.name)
        if random.random() < 0.15:
            message.ClearField(field.name)
        elif field.message_type and field.is_repeated:
            item = value.add() if not value or random.random() < 0.1 else random.choice(value)
            change(random, item)
        elif field.message_type:
            value.SetInParent()
            change(random, value)
        else:
            for candidate in random.sample([*VALUES, b"", b"\xff" * 8, b"\0" * 65], len(VALUES)):
                with suppress(TypeError, ValueError, OverflowError, AttributeError):
                    return value.append(candidate) if field.is_repeated else setattr(message, field.name, candidate)

    def mutate(random, data):
        if random.random() < 0.2:
            return of_bytes(random, data)
        message = kind.FromString(data)
        for _ in range(random.choice([1, 1, 2, 3])):
            change(random, message)
        return message.SerializeToString()

    return mutate


def of_hdf5(random, data):
    """Overwrite in place, near what is not padding: HDF5 is full of offsets, and a shift spoils them all."""
    data, used = bytearray(data), [at for at in range(512, len(data)) if data[at]]
    for _ in range(random.choice([1, 1, 2, 4])):
        data[min(random.choice(used) + random.randrange(8), len(data) - 1)] = random.choice(
            [0, 1, 255, *random.randbytes(2)]
        )
    return bytes(data)
