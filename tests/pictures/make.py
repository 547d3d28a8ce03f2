"""Writes the pictures in this folder with Pillow, and with `avifenc` of libavif what Pillow cannot.

Upright and over white, all show the same four quarters: in colour, in grey, or with only the first black.
"""

import subprocess
import tempfile
from pathlib import Path

from PIL import Image

HERE = Path(__file__).parent
PHOTOMETRIC, FILL_ORDER, ORIENTATION, T4_OPTIONS = 262, 266, 274, 292


def quarters(mode, colours):
    picture = Image.new(mode, (64, 32))
    for index, colour in enumerate(colours):
        picture.paste(Image.new(mode, (32, 16), colour), (index % 2 * 32, index // 2 * 16))
    return picture


def oriented(code):
    exif = Image.Exif()
    exif[ORIENTATION] = code
    return {"exif": exif, "quality": 98}


rgb = quarters("RGB", [(200, 30, 30), (30, 200, 30), (30, 30, 200), (255, 255, 255)])
alpha = quarters("RGBA", [(200, 30, 30, 255), (0, 193, 0, 225), (30, 30, 200, 255), (0, 0, 0, 0)])
palette = quarters("P", [0, 1, 2, 3])
palette.putpalette([200, 30, 30, 30, 200, 30, 30, 30, 200, 0, 0, 0])
grey = quarters("L", [40, 100, 160, 255])
opaque_palette = quarters("P", [0, 1, 2, 3])
opaque_palette.putpalette([200, 30, 30, 30, 200, 30, 30, 30, 200, 255, 255, 255])
bilevel = quarters("1", [0, 255, 255, 255])
grey_alpha = quarters("LA", [(40, 255), (100, 255), (0, 95), (0, 0)])
grey16 = quarters("I;16", [257 * level for level in (40, 100, 160, 255)])
lzw = {"compression": "tiff_lzw"}
animation = {"save_all": True, "append_images": [rgb.rotate(180)], "lossless": True}

for name, picture, options in [
    ("rgb.png", rgb, {}),
    ("palette.png", palette, {"transparency": 3}),
    ("alpha.png", alpha, {}),
    ("rgb.jpg", rgb, {"quality": 98}),
    ("progressive.jpg", rgb, {"quality": 98, "progressive": True}),
    ("cmyk.jpg", rgb.convert("CMYK"), {"quality": 98}),
    ("turned.jpg", rgb.transpose(Image.Transpose.ROTATE_90), oriented(6)),
    ("mirrored.jpg", rgb.transpose(Image.Transpose.TRANSVERSE), oriented(7)),
    ("alpha.webp", alpha, {"lossless": True}),
    ("turned.webp", rgb.transpose(Image.Transpose.ROTATE_270), oriented(8)),
    ("animated.webp", rgb, animation),
    ("animated.gif", rgb, animation),
    ("grey.png", grey, {}),
    ("grey16.png", grey16, {}),
    ("grey-alpha.png", grey_alpha, {}),
    ("grey.jpg", grey, {"quality": 98}),
    ("two.mpo", rgb, {"save_all": True, "append_images": [grey.copy()], "quality": 98}),
    ("palette.bmp", opaque_palette, {}),
    ("bilevel.bmp", bilevel, {}),
    ("alpha.ico", alpha, {"sizes": [(64, 32)]}),
    ("rgb.ico", rgb, {"sizes": [(16, 8), (64, 32)]}),
    ("bilevel.pbm", bilevel, {}),
    ("grey.pgm", grey, {}),
    ("alpha.jp2", alpha, {}),
    ("grey.j2k", grey, {}),
    ("pages.tiff", rgb, {"save_all": True, "append_images": [grey.copy()]} | lzw),
    ("alpha.tiff", alpha, {"compression": "tiff_adobe_deflate"}),
    ("palette.tiff", opaque_palette, {"big_tiff": True}),
    ("palette-lzw.tiff", opaque_palette, lzw),
    ("cmyk.tiff", rgb.convert("CMYK"), lzw),
    ("jpeg.tiff", rgb, {"compression": "jpeg", "quality": 98}),
    ("ycbcr.tiff", rgb.convert("YCbCr"), {"compression": "jpeg", "quality": 98}),
    ("turned.tiff", rgb.transpose(Image.Transpose.ROTATE_90), {"tiffinfo": {ORIENTATION: 6}} | lzw),
    ("grey16.tiff", grey16, lzw),
    ("grey-alpha.tiff", grey_alpha, {"compression": "packbits"}),
    ("bilevel.tiff", bilevel, {}),
    ("bilevel-huffman.tiff", bilevel, {"compression": "tiff_ccitt"}),
    ("bilevel-group3.tiff", bilevel, {"compression": "group3", "tiffinfo": {FILL_ORDER: 2}}),
    ("bilevel-group3-2d.tiff", bilevel, {"compression": "group3", "tiffinfo": {T4_OPTIONS: 5}}),
    ("bilevel-group4.tiff", bilevel, {"compression": "group4", "strip_size": 100, "tiffinfo": {PHOTOMETRIC: 0}}),
    ("rgb.avif", rgb, {"quality": 95}),
    ("alpha.avif", alpha, {"quality": 95, "subsampling": "4:2:2", "range": "limited"}),
    ("premultiplied.avif", alpha, {"quality": 95, "alpha_premultiplied": True}),
    ("turned.avif", rgb.transpose(Image.Transpose.ROTATE_90), oriented(6)),
    ("mirrored.avif", rgb.transpose(Image.Transpose.TRANSVERSE), oriented(7)),
    ("flipped.avif", rgb.transpose(Image.Transpose.FLIP_LEFT_RIGHT), oriented(2)),
    ("animated.avif", rgb, {"save_all": True, "append_images": [rgb.rotate(180)], "quality": 95}),
    ("grey.avif", grey, {"quality": 95, "subsampling": "4:0:0"}),
]:
    picture.copy().save(HERE / name, **options)

for name, picture, options in [
    ("ten-bits.avif", rgb, "--depth 10 --cicp 1/13/1 --range limited --min 0 --max 4"),
    ("lossless.avif", rgb, "--lossless"),
    # A tile has at least 64 pixels each way.
    ("large-grid.avif", alpha.resize((256, 128), Image.Resampling.NEAREST), "--grid 4x2 --min 0 --max 4"),
]:
    with tempfile.NamedTemporaryFile(suffix=".png") as source:
        picture.save(source.name)
        subprocess.run(["avifenc", *options.split(), source.name, HERE / name], check=True)
