"""Every file reader as a target of fuzzing.py, with valid synthetic files and some hostile ones."""

import gzip
import io
import json
import shutil
import struct
import tomllib
import zlib
from collections import deque
from contextlib import suppress
from functools import partial
from importlib.resources import files

import nibabel
import numpy as np
import openpyxl
import scipy.io
import tomli_w

import brainib
import mutations
from brainib.atlases import load_atlas
from brainib.candidates import read_plan
from brainib.configuration import configure, study_flags, study_toml
from brainib.region_tables import coded_regions
from brainib.site.data import read_data
from brainib_client import reader
from brainib_client.cache import Cache
from brainib_client.finding.runs import Run
from brainib_client.folder import SiteFolder
from brainib_client.images import confounds, nifti, sidecars
from brainib_client.images.atlases import Spheres
from brainib_client.images.reading import Imaging, read_images
from brainib_client.matrices import is_matrix, refuse_damaged_matrix, survey_matrices
from brainib_client.table import number, read_table
from brainib_client.timeseries import read_series
from brainib_core.connectome.regions import Regions
from brainib_core.documents import read_json
from brainib_core.model_file import save_model
from brainib_core.model_header import Header
from brainib_core.models.registry import build_model
from brainib_core.protocol.denoising import Denoising
from brainib_core.protocol.identity import Card, Kit
from brainib_core.protocol.proposal import Proposal
from brainib_core.protocol.requests import LOSSES, Job
from brainib_server.checkpoint import Checkpoint, JobState, load_checkpoint, save_checkpoint
from brainib_server.folder import CoordinatorFolder
from fuzzing import Target
from mutations import of_bytes, of_json, of_text, of_toml, with_header, with_member

SERIES = np.random.default_rng(0).normal(size=(12, 6)).round(3)
MATRIX = np.corrcoef(SERIES.T)
AFFINE = np.diag([3.0, 3, 3, 1])
ROWS = [["id", "site", "dx", "age"], *([f"s{at}", "A", at % 2, 20.5 + at] for at in range(6))]
REGIONS = [["index", "name", "network", "x", "y", "z"], *([at, f"r{at}", "visual", at, -at, 2.5] for at in (1, 2, 3))]
DEEP_JSON = [b"[" * 200_000, b'{"a":' * 100_000 + b"1" + b"}" * 100_000, b'{"version": ' + b"9" * 500_000 + b"}"]
HOSTILE_TOML = [
    b"a = " + b"[" * 200_000,
    b"data = " + b"{a = " * 100_000,
    b"data" + b".a" * 400_000 + b" = 1",
    b"[model" + b".a" * 900 + b"]\nb" + b".a" * 900 + b" = 1",
    b"seed = " + b"9" * 500_000,
    b"seed = 0x" + b"f" * 500_000,
    b"a = " + b'"=' * 400_000,
    b"".join(b"k%d = 1\n" % at for at in range(5_000)),
]
LONG_CELLS = [b"0" * 100_000 + b"x", b"1" * 100_000 + b"x", b"1" + b" " * 100_000 + b"x", b"9" * 100_000]


def written(write, *arguments, **options):
    write(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def text(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows).encode()


def deflated_zeros(head, megabytes):
    """Return a raw deflate stream of ``head`` and zeros, made by repeating one compressed block."""
    packer = zlib.compressobj(wbits=-15)
    start, block = (packer.compress(part) + packer.flush(zlib.Z_FULL_FLUSH) for part in (head, bytes(2**20)))
    return start + block * megabytes + packer.flush()


def tables():
    def read(path):
        for row in read_table(path, ["id"], sheets=["Sheet"]).rows[:20]:
            deque(map(number, row.values()))

    def texts():
        wide = b"id," + b",".join(b"c%d" % at for at in range(20_000)) + b"\n"
        return [
            *(text(ROWS) + b"s,A,1," + cell for cell in LONG_CELLS),
            wide + b"a\n" * 100_000,
            b"id,a\n" + b'"' * 300_001,
        ]

    def workbooks():
        def rows(content):
            end = b"</sheetData>"
            return with_member(workbook, "xl/worksheets/sheet1.xml", lambda xml: xml.replace(end, content + end))

        entities = b"".join(b'<!ENTITY e%d "%s">' % (at + 1, b"&e%d;" % at * 10) for at in range(10))
        laughs = b'<!DOCTYPE a [<!ENTITY e0 "ha">' + entities + b"]><a>&e10;</a>"
        return [
            rows(b'<row r="999999999999"><c><v>1</v></c></row>'),
            rows(b"".join(b'<row r="%d"><c r="ZZZ%d"><v>1</v></c></row>' % (at, at) for at in range(9, 30_000))),
            rows(b"<row>" + b"<c/>" * 12_000_000 + b"</row>"),
            rows(b"<a>" * 100_000 + b"</a>" * 100_000),
            with_member(workbook, "xl/workbook.xml", lambda _: laughs),
        ]

    book = openpyxl.Workbook()
    for row in ROWS:
        book.active.append(row)
    workbook, titled = written(book.save), b"A title\n" + text(ROWS, ";").replace(b".", b",")
    return {
        "csv": Target("table.csv", read, [text(ROWS), titled], of_text, texts),
        "tsv": Target("table.tsv", read, [text(ROWS, "\t"), text(ROWS, "\t").decode().encode("utf-16")], of_text),
        "xlsx": Target("table.xlsx", read, [workbook], mutations.of_zip, workbooks),
        "regions": Target("regions.csv", coded_regions, [text(REGIONS)], of_text),
        "spheres": Target("atlas.csv", lambda path: load_atlas(str(path), 5).identity, [text(REGIONS)], of_text),
    }


def read_scan(path):
    if is_matrix(series := read_series(path)):
        return survey_matrices("view", [series], True, "correlation").fisher_z(series)
    return refuse_damaged_matrix(series)


def scans():
    def texts():
        cells = (text(SERIES) + b"1,2,3,4,5," + cell + b"\n" for cell in LONG_CELLS)
        return [*cells, *(cell + b",1,2\n" + text(SERIES[:, :3]) for cell in LONG_CELLS), b"1\n" * 200_000]

    def npy(header):
        return b"\x93NUMPY\x02\x00" + struct.pack("<I", len(header)) + header.encode() + bytes(64)

    def arrays():
        shapes = [
            "(1000000000, 1000000000)",
            f"({2**62}, {2**62})",
            f"({10**30},)",
            "(-1, 8)",
            "(" * 5_000,
            "-" * 9_000 + "1",
        ]
        claims = [npy(f"{{'descr': '<f8', 'fortran_order': False, 'shape': {shape}}}") for shape in shapes]
        return [*claims, written(np.save, np.array([print])), written(np.save, np.empty((0, 10**12)))]

    def mats():
        def claiming(offset, size, tail=b""):
            return plain[:offset] + struct.pack("<I", size) + tail

        def bomb(head):
            packed = b"\x78\x9c" + deflated_zeros(head[128:], 3_000)
            return plain[:128] + struct.pack("<II", 15, len(packed)) + packed

        name, values = 172, 180  # Where the sizes of the variable's name and values lie.
        unknown_type = plain[:176] + struct.pack("<I", 200) + plain[180:]
        long_name = plain[:168] + struct.pack("<I", 1) + claiming(name, 2**32 - 8)[name:]
        return [
            unknown_type,
            long_name,
            claiming(values, 2**32 - 8),
            bomb(long_name),
            bomb(claiming(values, 3 * 10**9)),
        ]

    def loop():
        return [struct.pack("<5i", 0, -1, 3, 0, 4) + b"abc\0" + bytes(200)]

    plain = written(scipy.io.savemat, {"x": SERIES})
    several = written(scipy.io.savemat, {"note": "a", "ROISignals": SERIES.astype("f4"), "s": {"tr": [2, [3]]}})
    named = text([["time", *"abcdef"], *([at, *row] for at, row in enumerate(SERIES))], "\t")
    ragged = text((row[: at + 1] for at, row in enumerate(MATRIX)), " ")
    vector = MATRIX[np.triu_indices(6, 1)]
    found = {
        "series": Target(
            "scan.1D", read_scan, [text(SERIES), named, text(SERIES, ";").replace(b".", b",")], of_text, texts
        ),
        "matrix": Target("scan.csv", read_scan, [text(MATRIX), text([vector]), ragged], of_text),
        "npy": Target(
            "scan.npy", read_scan, [written(np.save, one) for one in (SERIES, MATRIX, vector)], of_bytes, arrays
        ),
        "mat4": Target("scan.mat", read_scan, [written(scipy.io.savemat, {"x": SERIES}, format="4")], of_bytes, loop),
        "mat5": Target("scan.mat", read_scan, [plain, several], mutations.of_mat, mats),
    }
    with suppress(ModuleNotFoundError):
        valid = [mat73(data=SERIES), mat73(data=SERIES, compression="gzip", chunks=(6, 6))]

        def claims():
            bomb = mat73(b"\x78\x9c" + deflated_zeros(b"", 3_000), shape=(6, 6), dtype="f8", compression="gzip")
            return [
                bomb,
                mat73(shape=(10**6, 10**6), dtype="f8", chunks=(9, 9)),
                mat73(shape=(5_000, 5_000), dtype="f8", chunks=(1, 1)),
            ]

        found["mat73"] = Target("scan.mat", read_scan, valid, mutations.of_hdf5, claims)
    return found


def mat73(chunk=b"", **dataset):
    import h5py

    with h5py.File(file := io.BytesIO(), "w", userblock_size=512) as saved:
        saved.create_dataset("x", **dataset).attrs["MATLAB_class"] = np.bytes_("double")
        if chunk:
            saved["x"].id.write_direct_chunk((0, 0), chunk)
    return b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM" + file.getvalue()[128:]


def images(root):
    def read(path):
        deque(nifti.stream(nifti.read_header(path)), 0)

    def timing(path):
        fields = sidecars.read_sidecar(path)
        return sidecars.repetition_time(header, fields, None), sidecars.slice_timing(header, fields)

    def shaped(*shape):
        return bold[0][:40] + struct.pack("<8h", len(shape), *shape, *[1] * (7 - len(shape))) + bold[0][56:]

    def claims():
        return [shaped(30_000, 30_000, 30_000, 30_000), shaped(250, 250, 250, 500), shaped(-1, 2, 2)]

    def bombs():
        return [*map(gzip.compress, claims()), b"\x1f\x8b\x08" + bytes(7) + deflated_zeros(bold[0], 3_000)]

    volumes = np.arange(4 * 4 * 4 * 3, dtype=np.int16).reshape(4, 4, 4, 3)
    bold = [kind(volumes, AFFINE).to_bytes() for kind in (nibabel.Nifti1Image, nibabel.Nifti2Image)]
    labels = [nibabel.Nifti1Image((volumes[..., 1] % 5).astype(kind), AFFINE).to_bytes() for kind in ("i2", "f4")]
    (root / "bold.nii").write_bytes(bold[0])
    header = nifti.read_header(root / "bold.nii")
    sidecar = json.dumps(
        {"RepetitionTime": 2, "SliceTiming": [0, 1, 0.5, 1.5], "SliceEncodingDirection": "k-"}
    ).encode()
    names = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]
    more = ["csf", "white_matter", "global_signal", "framewise_displacement", "non_steady_state_outlier00"]
    table = text([names + more, *([*row, *abs(row[:4]), int(at == 0)] for at, row in enumerate(SERIES))], "\t")
    fmriprep = partial(confounds.read_fmriprep, recipe=Denoising())

    def extract(path):
        return read_images(
            Run(path, "scan", True), [spheres], Imaging(recipe, 1, False, 2), Cache(path.with_name("cache"))
        )

    def regridded(random, data):
        """Damage the sform alone, since chance seldom leaves an affine that passes."""
        sform = np.frombuffer(data[280:328], "<f4").reshape(3, 4).copy()
        for _ in range(random.randint(1, 3)):
            sform[random.randrange(3), random.randrange(4)] = random.choice([-1, 1]) * 10 ** random.uniform(-3, 3)
        return data[:280] + sform.tobytes() + data[328:] if random.random() < 0.7 else of_bytes(random, data)

    def needles():
        thin = [normalised(np.diag(sizes)) for sizes in ([1e-7, 1e3, 1e3, 1], [0.11, 0.11, 0.11, 1])]
        return [*thin, normalised(AFFINE, (30_000, 1, 1, 3))]

    def normalised(affine, shape=(5, 6, 4, 12)):
        image = nibabel.Nifti1Image(np.random.default_rng(0).integers(90, 110, shape, np.int16), affine)
        image.set_sform(affine, "mni")
        return image.to_bytes()

    spheres = Spheres(Regions(names=["a", "b"], coordinates=[(3, 3, 3), (9, 12, 6)]), 3)
    recipe = Denoising(smoothing=6, high_pass=0, low_pass=0, motion=0, tissue=False)

    def wide():
        return [table.replace(b"\n", b"\t" * 20_000 + b"\n", 1) + b"1\n" * 100_000]

    return {
        "nifti": Target("bold.nii", read, bold, of_bytes, claims),
        "nifti.gz": Target("bold.nii.gz", read, list(map(gzip.compress, bold)), mutations.of_gzip, bombs),
        "extraction": Target("bold.nii", extract, [normalised(AFFINE)], regridded, needles),
        "labels": Target("atlas.nii", lambda path: load_atlas(str(path), 5).voxels(header.grid), labels, of_bytes),
        "sidecar": Target("bold.json", timing, [sidecar], of_json, lambda: DEEP_JSON),
        "fmriprep": Target("confounds.tsv", fmriprep, [table], of_text, wide),
        "motion": Target("rp.par", confounds.read_motion, [text(SERIES, " "), text([names, *SERIES])], of_text),
        "xcp-d": Target("motion.tsv", reader._displacement_column, [table], of_text, wide),
    }


def documents(hospitals):
    def flags():
        return study_flags(*[None] * 8) | {"data": {}}

    def toml(file, read, *valid):
        return Target(file, read, valid, of_toml, lambda: HOSTILE_TOML)

    def exchanged(model, *valid):
        return Target("sent.json", lambda path: read_json(model, path, "file"), valid, of_json, lambda: DEEP_JSON)

    proposals = [hospitals.propose(model={"name": name}, evaluate="kfold") for name in ("brainib", "mgin-paper")]
    proposals.append(hospitals.propose(privacy={"epsilon": 3.0}, evaluate="holdout"))
    studies = [study_toml(proposal.study).encode() for proposal in proposals]
    presets = [b"[data]\n" + b'preset = "abide"\nlabel = "dx"\npositive = [1]\natlas = "aal116"\nfiles = ["*a*"]']
    presets += [b'version = 1\nmodel = "linear"\nfolds = 5\nexplain = false\ndenoising = "mgin"\n']
    for preset in sorted(files("brainib").joinpath("presets").iterdir()):
        presets.append(tomli_w.dumps({"data": tomllib.loads(preset.read_text())}).encode())
    grid = {
        "scans": "a",
        "models": ["gin", {"name": "mlp", "dropout": 0.1}],
        "grid": {"layers": [1, 2], "density": 0.1},
    }
    comparison = tomli_w.dumps({"seed": 1, "model": {"embedding": 4}, "compare": grid}).encode()
    site, coordinator = hospitals.here, hospitals.coordinator
    spelt_out = tomli_w.dumps(
        site.settings().model_dump(exclude_none=True) | {"policy": {"epsilon": 3.0, "delta": 1e-4}}
    ).encode()
    old = json.loads(proposals[0].text())
    old["study"] = {"version": 1} | {key: old["study"][key] for key in ("label", "views", "training", "explain")}
    return {
        "study.toml": toml("study.toml", lambda path: configure(path, flags()).denoising, *studies, *presets),
        "compare.toml": toml("study.toml", lambda path: read_plan(path, flags()), comparison),
        "site.toml": toml("site.toml", lambda path: read_data(SiteFolder(path.parent)), spelt_out),
        "coordinator.toml": toml(
            "coordinator.toml",
            lambda path: CoordinatorFolder(path.parent).settings().listen_address(),
            b'version = 1\naddress = "example.org:8443"\nlisten = "[::1]:1"\n[monitoring]\nhealth = "127.0.0.1:2"\n',
            coordinator.settings_file.read_bytes(),
        ),
        "card": exchanged(Card, site.card_file.read_bytes()),
        "kit": exchanged(Kit, site.kit_file.read_bytes()),
        "proposal.json": exchanged(Proposal, *(one.text().encode() for one in proposals), json.dumps(old).encode()),
    }


def stored(hospitals):
    def read_store(path):
        for file in hospitals.here.store_path.iterdir():
            if not path.with_name(file.name).exists():
                shutil.copy(file, path.parent)
        store = brainib.Store(path.parent)
        for at, view in enumerate(store.manifest.views):
            subjects = store.manifest.subjects
            assert store.connectivity(at).shape == (len(subjects), view.regions * (view.regions - 1) // 2)
            assert [one.shape for one in store.timeseries(at)] == [
                (s.scans[at].volumes, view.regions) for s in subjects
            ]

    def read_checkpoint(path):
        for state in load_checkpoint(path).jobs:
            assert (state.weights.ndim, state.weights.dtype.kind, state.losses.shape[1:]) == (1, "f", (LOSSES,))

    def model(name):
        study = hospitals.propose(model={"name": name}).study
        weights = build_model(study.model, study.regions, study.extras).state_dict()
        save_model(file, {name: own.zero_() for name, own in weights.items()}, Header(held_out=None, study=study))
        return file.read_bytes()

    def huge_models():
        def enlarged(text, views):
            header = json.loads(text)
            own = json.loads(header["__metadata__"]["brainib"])
            own["study"]["views"] = [{"name": "a", "regions": 2_000}] * views
            return json.dumps(header | {"__metadata__": {"brainib": json.dumps(own)}}).encode()

        claims = [with_header(one, partial(enlarged, views=views)) for one in models for views in (30, 20_000)]
        return [*claims, with_header(models[0], lambda _: DEEP_JSON[1]), struct.pack("<Q", 2**62) + b"{}"]

    file, store = hospitals.root / "saved.safetensors", hospitals.here.store_path
    models = [model(name) for name in ("brainib", "mlp", "mgin")]
    state = JobState(Job(held_out=None, subjects=9), np.ones(4), False, np.ones((2, LOSSES)), {"m": np.ones(4)})
    save_checkpoint(file, Checkpoint([state, state], 2, 1.0, {"2": np.ones((2, 3))}))
    return {
        "model": Target("model.safetensors", brainib.load_model, models, mutations.of_safetensors, huge_models),
        "checkpoint": Target("latest.safetensors", read_checkpoint, [file.read_bytes()], mutations.of_safetensors),
        "store.json": Target(
            "store.json", read_store, [(store / "store.json").read_bytes()], of_json, lambda: DEEP_JSON
        ),
        "store.npy": Target("connectivity-0.npy", read_store, [(store / "connectivity-0.npy").read_bytes()], of_bytes),
    }


def targets(hospitals):
    return tables() | scans() | images(hospitals.root) | documents(hospitals) | stored(hospitals)
