"""English text that every Python installation has: the pages behind `help()` (Python Software Foundation, PSF-2.0)."""

import zlib
from pydoc_data.topics import topics

QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def paragraphs() -> tuple[list[str], list[str]]:
    """Training and held-out paragraphs of prose. Pages repeat each other, so a paragraph's hash decides its side."""
    blocks = (" ".join(block.split()) for page in topics.values() for block in page.translate(QUOTES).split("\n\n"))
    prose = dict.fromkeys(b for b in blocks if b.isascii() and b[:1].isalpha() and b.endswith((".", ":")))
    held_out = [paragraph for paragraph in prose if zlib.crc32(paragraph.encode()) % 10 == 0]
    return [paragraph for paragraph in prose if paragraph not in held_out], held_out
