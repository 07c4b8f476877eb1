# PyInstaller runs this, with its own classes in scope.
import sys
from importlib.util import find_spec
from pathlib import Path

from PyInstaller.utils.hooks import collect_data_files, copy_metadata

from program.licences import licences

ROOT = Path(find_spec("tapster").origin).parent
MODULES = [
    ".".join(("tapster", *file.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__")
    for file in ROOT.rglob("*.py")
]
# Optional parts of our libraries, which Tapster never calls.
LEFT_OUT = [
    *("hf_xet", "pip", "setuptools", "pkg_resources", "tkinter", "readline", "curses", "unittest"),
    *("matplotlib", "pygments", "rich", "IPython", "pandas", "pytest", "hypothesis", "mypy"),
    *("PIL.ImageFont", "PIL._imagingft", "PIL.ImageCms", "PIL._imagingcms", "PIL.ImageTk"),
    *("PIL._imagingtk", "cryptography", "fsspec", "playwright", "openai", "anthropic", "trio"),
    *("_pytest", "requests", "urllib3", "charset_normalizer", "pydantic.v1", "pydantic.mypy"),
    *("numpy.f2py", "numpy.testing", "pydoc_data", "doctest", "pdb", "lib2to3", "xmlrpc"),
    *("numpy.fft", "numpy.polynomial", "huggingface_hub.inference", "yaml._yaml"),
    *(f"_codecs_{script}" for script in ("cn", "hk", "iso2022", "jp", "kr", "tw")),
    # Of rapidfuzz's compiled parts Tapster needs only the plain distances.
    *(f"rapidfuzz.{part}" for part in ("fuzz_cpp", "process_cpp", "process_cpp_impl", "utils_cpp")),
    *(f"rapidfuzz.{part}_{kind}" for part in ("fuzz_cpp", "distance.metrics_cpp") for kind in ("avx2", "sse2")),
]
FROM_THE_SYSTEM = (
    # A GPU's driver may need newer ones than those of the machine that builds the program.
    *("libstdc++.so", "libgcc_s.so"),
    # Desktop Linux has these, and keeps them patched.
    *("libssl.so.3", "libcrypto.so.3", "liblzma.so.5", "libz.so.1"),
)

found = Analysis(
    [str(ROOT / "cli/program.py")],
    hiddenimports=[*MODULES, "socksio"],
    excludes=LEFT_OUT,
    # Without docstrings and assertions.
    optimize=2,
    datas=[*collect_data_files("tapster"), *copy_metadata("tapster")],
)
binaries = [entry for entry in found.binaries if not entry[0].startswith(FROM_THE_SYSTEM)]
# It tells where the program was built.
datas = [entry for entry in found.datas if not entry[0].endswith(("direct_url.json", "RECORD"))]
text = licences(source for _, source, _ in (*found.pure, *binaries, *datas))
notice = Path(workpath, "Licences.txt")
notice.write_text(text, "utf-8")

is_stripped = sys.platform == "linux"
program = EXE(
    PYZ(found.pure),
    found.scripts,
    exclude_binaries=True,
    name="Tapster",
    console=False,
    strip=is_stripped,
    upx=False,
    # A Mac hands a dropped file over as an event.
    argv_emulation=sys.platform == "darwin",
)
# Stripping breaks the libraries that a wheel has brought along, and they have no symbols anyway.
plain = [entry for entry in binaries if ".libs" in entry[0]]
folder = COLLECT(
    program,
    [entry for entry in binaries if entry not in plain],
    [(name, source, "DATA" if is_stripped else kind) for name, source, kind in plain],
    datas,
    [("Licences.txt", str(notice), "DATA")] * (sys.platform == "darwin"),
    name="Tapster",
    strip=is_stripped,
    upx=False,
)
Path(folder.name, "Licences.txt").write_text(text, "utf-8")
if sys.platform == "darwin":
    documents = {"CFBundleTypeExtensions": ["gguf", "kcpps"], "CFBundleTypeRole": "Viewer"}
    BUNDLE(
        folder,
        name="Tapster.app",
        bundle_identifier="tapster",
        info_plist={"CFBundleDocumentTypes": [documents], "LSUIElement": True},
    )
