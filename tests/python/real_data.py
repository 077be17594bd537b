"""Real photos and real English, from packages that the tests install anyway."""

import re

import numpy as np

PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins", "immunohistochemistry")


def _photo(name):
    from skimage import color, data

    pixels = data.stereo_motorcycle()[0] if name == "motorcycle" else getattr(data, name)()
    return color.gray2rgb(pixels) if pixels.ndim == 2 else pixels


def crops(count, seed, size=(224, 224), least=0.4, names=(*PHOTOS, "motorcycle")):
    """Random parts of scikit-image's photos, normalized as ImageNet's models want them."""
    from PIL import Image

    rng = np.random.default_rng(seed)
    photos = [Image.fromarray(_photo(name)) for name in names]
    for number in range(count):
        photo = photos[number % len(photos)]
        width, height = (side * rng.uniform(least, 1) for side in photo.size)
        left, top = rng.uniform(0, photo.width - width), rng.uniform(0, photo.height - height)
        part = photo.resize(size[::-1], Image.BILINEAR, (left, top, left + width, top + height))
        pixels = (np.asarray(part) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        yield pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C")


def sentences():
    """The distinct sentences of the language reference that comes with Python, in order."""
    from pydoc_data.topics import topics

    paragraphs = (part for text in topics.values() for part in text.split("\n\n"))
    prose = (" ".join(part.split()) for part in paragraphs if part[:1].isalpha())
    found = (each for text in prose for each in re.split(r"(?<=[a-z)]\.) (?=[A-Z])", text))
    plain = re.compile(r"[A-Z][\w ,;()’'\"-]{30,240}\.")  # noqa: RUF001
    return list(dict.fromkeys(each for each in found if plain.fullmatch(each)))
