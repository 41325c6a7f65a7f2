"""Link AMD's object file into the shared library that HIP loads, and read its metadata.

The object refers to nothing outside itself, so linking is little more than giving each section
an address. Here an address is also the offset in the file.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack

from attnc.ir.counts import round_up

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")
_PAGE_BYTES = 4096

_ET_DYN = 3
_SYMTAB, _STRTAB, _RELA, _HASH, _DYNAMIC, _NOTE, _DYNSYM = 2, 3, 4, 5, 6, 7, 11
_WRITE, _ALLOC, _EXECUTE = 1, 2, 4
_PT_LOAD, _PT_DYNAMIC, _PT_NOTE, _PT_PHDR = 1, 2, 4, 6
_PERMISSIONS = {_ALLOC: 4, _ALLOC | _EXECUTE: 5, _ALLOC | _WRITE: 6}  # of a section's segment
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 4, 5, 6, 10, 11
_SEGMENTS = 6
# Each kind writes so many bytes of a distance, from this byte of it on: REL64, REL32_LO, REL32_HI.
_RELOCATIONS = {5: (8, 0), 10: (4, 0), 11: (4, 4)}


@dataclass(eq=False)
class _Section:
    name: bytes
    kind: int
    flags: int
    data: bytearray
    alignment: int = 8
    link: int = 0
    info: int = 0
    entry_bytes: int = 0
    offset: int = 0

    @property
    def end(self) -> int:
        return self.offset + len(self.data)


class _Symbol(NamedTuple):
    name: int  # an offset into the table of names
    info: int  # the binding is in the upper four bits, and zero for a local symbol
    visibility: int
    section: int
    value: int
    size: int


def metadata(code: bytes) -> dict[str, Any]:
    """The note in which the compiler describes each kernel to the runtime."""
    note = next(section.data for section in _sections(code) if section.kind == _NOTE)
    name_bytes, size_bytes, _ = struct.unpack_from("<III", note)
    start = 12 + round_up(name_bytes, 4)
    described: dict[str, Any] = msgpack.unpackb(note[start : start + size_bytes])
    return described


def link(code: bytes) -> bytes:
    given = _sections(code)
    table = next(section for section in given if section.kind == _SYMTAB)
    symbols = [_Symbol(*fields) for fields in _SYMBOL.iter_unpack(table.data)]
    exported = [symbols[0], *(symbol for symbol in symbols if symbol.info >> 4)]
    names, table_bytes = given[table.link].data, len(exported) * _SYMBOL.size

    # One bucket whose chain holds every symbol is a valid hash table, and there are only a few.
    chain = [1, len(exported), len(exported) - 1, 0, *range(len(exported) - 1)]
    hashes = bytearray(struct.pack(f"<{len(chain)}I", *chain))
    dynsym = _Section(b".dynsym", _DYNSYM, _ALLOC, bytearray(table_bytes), 8, 3, 1, _SYMBOL.size)
    hashed = _Section(b".hash", _HASH, _ALLOC, hashes, 4, link=1, entry_bytes=4)
    dynstr = _Section(b".dynstr", _STRTAB, _ALLOC, names, 1)
    dynamic = _Section(b".dynamic", _DYNAMIC, _ALLOC | _WRITE, bytearray(6 * 16), 8, 3, 0, 16)
    constants = [section for section in given if section.flags & 7 == _ALLOC]
    text = [section for section in given if section.flags & 7 == _ALLOC | _EXECUTE]
    loaded = [[dynsym, hashed, dynstr, *constants], text, [dynamic]]
    sections = [given[0], *(section for segment in loaded for section in segment)]
    # Some loaders read the ordinary symbol table and not the dynamic one.
    symtab = _Section(b".symtab", _SYMTAB, 0, dynsym.data, 8, len(sections) + 1, 1, _SYMBOL.size)
    sections += [symtab, _Section(b".strtab", _STRTAB, 0, names, 1)]
    titles = b"\0".join([*(section.name for section in sections), b".shstrtab\0"])
    sections.append(_Section(b".shstrtab", _STRTAB, 0, bytearray(titles), 1))

    position = _HEADER.size + _SEGMENTS * _SEGMENT.size
    for section in sections[1:]:
        starts_segment = section in (text[0], dynamic)
        section.offset = round_up(
            position, _PAGE_BYTES if starts_segment else section.alignment or 1
        )
        position = section.end

    _relocate(given, symbols)
    for index, symbol in enumerate(exported[1:], 1):
        home = given[symbol.section]
        placed = symbol._replace(section=sections.index(home), value=home.offset + symbol.value)
        _SYMBOL.pack_into(dynsym.data, index * _SYMBOL.size, *placed)
    tags = [_DT_SYMTAB, dynsym.offset, _DT_SYMENT, _SYMBOL.size, _DT_HASH, hashed.offset]
    tags += [_DT_STRTAB, dynstr.offset, _DT_STRSZ, len(names)]
    struct.pack_into(f"<{len(tags)}Q", dynamic.data, 0, *tags)
    return _file(code, sections, b"".join(_segments(loaded)))


def _sections(code: bytes) -> list[_Section]:
    header = _HEADER.unpack_from(code)
    start, count, titles = header[6], header[12], header[13]
    rows = list(_SECTION.iter_unpack(code[start : start + count * _SECTION.size]))
    sections = []
    for title, kind, flags, _, offset, size, linked, info, alignment, entry_bytes in rows:
        title += rows[titles][4]
        name, data = code[title : code.index(0, title)], bytearray(code[offset : offset + size])
        sections.append(_Section(name, kind, flags, data, alignment, linked, info, entry_bytes))
    return sections


def _relocate(sections: list[_Section], symbols: list[_Symbol]) -> None:
    for table in (section for section in sections if section.kind == _RELA):
        section = sections[table.info]
        for at, kind, index, addend in _RELOCATION.iter_unpack(table.data):
            symbol, (size, first) = symbols[index], _RELOCATIONS[kind]
            assert sections[symbol.section].offset, (
                "a kernel refers to something that is not loaded"
            )
            distance = sections[symbol.section].offset + symbol.value + addend - section.offset - at
            section.data[at : at + size] = struct.pack("<q", distance)[first : first + size]


def _segments(loaded: list[list[_Section]]) -> Iterator[bytes]:
    def segment(kind: int, flags: int, start: int, end: int, alignment: int) -> bytes:
        size = end - start
        return _SEGMENT.pack(kind, _PERMISSIONS[flags], start, start, start, size, size, alignment)

    yield segment(_PT_PHDR, _ALLOC, _HEADER.size, _HEADER.size + _SEGMENTS * _SEGMENT.size, 8)
    for sections in loaded:
        start = sections[0].offset // _PAGE_BYTES * _PAGE_BYTES
        yield segment(_PT_LOAD, sections[0].flags & 7, start, sections[-1].end, _PAGE_BYTES)
    for kind, wanted in ((_PT_DYNAMIC, _DYNAMIC), (_PT_NOTE, _NOTE)):
        only = next(each for sections in loaded for each in sections if each.kind == wanted)
        yield segment(kind, only.flags, only.offset, only.end, only.alignment)


def _file(code: bytes, sections: list[_Section], segments: bytes) -> bytes:
    image, rows, title = bytearray(round_up(sections[-1].end, 8)), [], 0
    for x in sections:
        image[x.offset : x.end] = x.data
        place = (x.offset if x.flags & _ALLOC else 0, x.offset, len(x.data))
        rest = (x.link, x.info, x.alignment, x.entry_bytes)
        rows.append(_SECTION.pack(title, x.kind, x.flags, *place, *rest))
        title += len(x.name) + 1
    identity, _, machine, version, _, _, _, chip, *_ = _HEADER.unpack_from(code)
    places = (0, _HEADER.size, len(image))  # of the entry point, the segments and the sections
    sizes = (_HEADER.size, _SEGMENT.size, _SEGMENTS, _SECTION.size, len(rows), len(rows) - 1)
    head = _HEADER.pack(identity, _ET_DYN, machine, version, *places, chip, *sizes) + segments
    return b"".join([head, image[len(head) :], *rows])
