"""Our declarations against the pinned headers, as a C++ compiler reads them."""

import ctypes
import re
import shutil
import subprocess
import sys
from ctypes import c_bool, c_char_p, c_float, c_void_p

import pytest

from tapster.native import pinned
from tapster.native.errors import StartupError
from tapster.native.libllama import bindings, breakdown
from tapster.proxy.api import open_model
from tests.support.llama_source import llama_library, llama_source, package_source

STRUCTS = [
    kind
    for kind in vars(bindings).values()
    if isinstance(kind, type) and ctypes.Structure in kind.__bases__
]
CALLBACKS = {name: kind for name, kind in vars(bindings).items() if hasattr(kind, "_restype_")}
CONSTANTS = {
    name: value
    for name, value in vars(bindings).items()
    if name.isupper() and isinstance(value, int)
}
CONSTANTS |= {
    f"{prefix}_{name.upper()}": value
    for prefix, names in bindings.ENUMS.items()
    for name, value in names.items()
}
PRELUDE = """
#include <cstdio>
#include <string>
#include <type_traits>
#include "llama.h"
#include "ggml-alloc.h"
#include "ggml-rpc.h"
#include "gguf.h"
#include "mtmd.h"
template <class T> std::string kind() {
    if constexpr (std::is_void_v<T>) return "void";
    else if constexpr (std::is_pointer_v<T>) return "pointer";
    else {
        const char * name = std::is_same_v<T, bool> ? "bool" : std::is_floating_point_v<T> ? "float"
            : std::is_class_v<T> ? "struct" : std::is_unsigned_v<T> ? "unsigned" : "int";
        return name + std::to_string(sizeof(T));
    }
}
template <class R, class... A> std::string signature(R (*)(A...)) { return (kind<R>() + ... + (" " + kind<A>())); }
template <class F> std::string signature_of() { return signature(std::decay_t<F>{}); }
"""


def kind(c_type):
    if c_type is None:
        return "void"
    if (
        c_type in (c_void_p, c_char_p)
        or hasattr(c_type, "contents")
        or hasattr(c_type, "_restype_")
    ):
        return "pointer"
    if issubclass(c_type, ctypes.Structure):
        name = "struct"
    else:
        name = {c_bool: "bool", c_float: "float"}.get(c_type) or (
            "int" if c_type(-1).value < 0 else "unsigned"
        )
    return f"{name}{ctypes.sizeof(c_type)}"


def claims():
    """Pairs of a C++ expression and the text that it must give."""
    for name, types in (bindings.FUNCTIONS | bindings.MTMD_FUNCTIONS).items():
        yield f"signature_of<decltype({name})>()", " ".join(map(kind, types))
    for name, callback in CALLBACKS.items():
        declared = name if name.endswith("callback") else f"decltype({name})"
        yield (
            f"signature_of<{declared}>()",
            " ".join(map(kind, (callback._restype_, *callback._argtypes_))),
        )
    for name, value in CONSTANTS.items():
        yield f"std::to_string({name})", str(value)
    for struct in STRUCTS:
        name, fields = struct.__name__, [field for field, _ in struct._fields_]
        # This compiles only if we name as many fields as the struct has.
        whole = f"[] {{ {name} s{{}}; auto [{', '.join(fields)}] = s; return std::to_string(sizeof s); }}()"
        yield whole, str(ctypes.sizeof(struct))
        for field, c_type in struct._fields_:
            place = f'kind<decltype({name}::{field})>() + " at " + std::to_string(offsetof({name}, {field}))'
            yield place, f"{kind(c_type)} at {getattr(struct, field).offset}"


def compiled(source, target, *options):
    includes = [
        f"-I{llama_source() / folder}" for folder in ("include", "ggml/include", "tools/mtmd")
    ]
    command = ["c++", "-std=c++17", "-w", *includes, *options, "-x", "c++", "-", "-o", target]
    ran = subprocess.run(command, input=source, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]
    return target


@pytest.mark.slow
def test_every_function_struct_and_constant_is_as_the_headers_have_it(tmp_path):
    ours = dict(claims())
    prints = "".join(f"puts(({expression}).c_str());\n" for expression in ours)
    program = compiled(f"{PRELUDE}int main() {{\n{prints}}}", tmp_path / "headers")

    theirs = subprocess.run([program], capture_output=True, text=True, check=True).stdout

    assert len(STRUCTS) == 14 and len(CALLBACKS) == 5
    assert ours == dict(zip(ours, theirs.splitlines(), strict=True))


def test_the_source_is_the_pinned_commit_and_its_breakdown_has_the_fields_that_we_read():
    head = package_source() / ".git/modules/vendor/llama.cpp/HEAD"
    header = (llama_source() / "src/llama-ext.h").read_text()
    fields = re.search(r"struct llama_memory_breakdown_data \{(.*?)total", header, re.DOTALL)[1]

    assert head.read_text().strip() == pinned.COMMIT
    assert re.findall(r"(\w+) (\w+) += 0;", fields) == [
        ("size_t", name) for name in ("model", "context", "compute")
    ]
    assert (
        "llama_memory_breakdown = std::map<ggml_backend_buffer_type_t, llama_memory_breakdown_data>"
        in header
    )


@pytest.mark.slow
def test_a_map_of_this_machines_standard_library_is_read_whole(tmp_path):
    source = """#include <map>
    #include <stddef.h>
    struct Sizes { size_t model, context, compute; };
    extern "C" std::map<void *, Sizes> make(size_t count) {
        std::map<void *, Sizes> map;
        for (size_t n = 1; n <= count; n++) map[(void *) n] = {2 * n, 3 * n, 4 * n};
        return map;
    }"""
    make = ctypes.CDLL(compiled(source, tmp_path / "map.so", "-shared", "-fPIC")).make
    make.restype, make.argtypes = breakdown.StdMap, [ctypes.c_size_t]
    layout = breakdown.LLVM if sys.platform == "darwin" else breakdown.GNU

    for count in (0, 1, 2, 37):
        values = sorted(breakdown.map_values(make(count).words, layout))
        assert values == [(n, 2 * n, 3 * n, 4 * n) for n in range(1, count + 1)]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (b"f5e6915", b"0a1b2c3", "it is commit 0a1b2c3"),
        (b"1.0.0-dev\0", b"1.1.0-dev\0", "it is version 1.1.0"),
    ],
)
def test_start_up_refuses_a_library_of_another_version(tiny_model, tmp_path, old, new, said):
    other = shutil.copytree(llama_library().folder, tmp_path / "other", symlinks=True)
    for file in other.iterdir():
        if not file.is_symlink():
            file.write_bytes(file.read_bytes().replace(old, new))

    with pytest.raises(StartupError, match=f"is not release b12651.*{said}"):
        open_model(tiny_model(), llama_dir=other, data_dir=tmp_path)
