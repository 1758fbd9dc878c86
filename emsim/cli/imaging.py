"""The command image."""

from pathlib import Path
from typing import Any

import click

from emsim.cli.options import path_type


def _parse_frequencies(context: click.Context, option: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(item) for item in text.split(",")]
    except ValueError as error:
        raise click.BadParameter(f"'{text}' is not a list of numbers, such as 2,3.5.") from error


@click.command("image")
@click.argument("data", metavar="DIR", help="A dataset's directory, or any .h5 file that emsim wrote.")
@click.option("-o", "--output", type=path_type, help="A .npz file.  [default: runs/DIR-images.npz]")
@click.option("--picture", type=path_type, help="A .png, .jpg, .svg or .pdf file.  [default: the output, as .png]")
@click.option("--method", help="A method from the list above.  [default: the one that suits the data]")
@click.option(
    "--image-size-mm", type=float, help="The side of the imaged square or cube.  [default: from the antennas]"
)
@click.option("--voxel-mm", type=float, help="The side of a voxel.  [default: from the wavelength]")
@click.option(
    "--artefact-removal",
    metavar="NAME",
    help="For radar: twin, adipose, empty, rotation, average, svd, adaptive or none.  [default: from the data]",
)
@click.option("--reference-sample", type=click.IntRange(0), help="For radar, subtract the scan of this sample.")
@click.option(
    "--background-permittivity",
    type=float,
    help="For radar, the relative permittivity of the medium, or of the medium around the body if the next two options "
    "describe one.  [default: estimated from each scan]",
)
@click.option("--body-permittivity", type=float, help="For radar, the relative permittivity of a round body.")
@click.option("--body-radius-mm", type=float, help="For radar, the radius of that body.")
@click.option("--regulariser", help="For an inversion: total-variation, smoothness or tikhonov.  [default: the first]")
@click.option(
    "--frequencies-ghz",
    metavar="F1,F2,...",
    callback=_parse_frequencies,
    help="For an inversion, the frequencies to use.  [default: from the size of the object]",
)
@click.option("--prior", metavar="outline|FILE", help="For an inversion, the body's labelled outline, or a .npy mask.")
@click.option("--split", help="Only this split.  [default: all usable samples]")
@click.option("--sample", type=click.IntRange(0), multiple=True, help="Only this sample. May be repeated.")
@click.option("--workers", type=click.IntRange(1), help="The number of threads.  [default: the number of cores]")
def image_samples(
    data: str, output: Path | None, picture: Path | None, sample: tuple[int, ...], **options: Any
) -> None:
    """Form an image of each sample of a simulated or imported dataset. It is not for diagnosis.

    \b
    Radar:      matched-filter, das, dmas, least-squares
    Inversion:  gauss-newton, born, contrast-source
    """  # fmt: skip
    from emsim.cli.default_names import choose_default_file
    from emsim.cli.terminal import open_progress_bar, print_summary
    from emsim.core.output_kinds import FIGURE, IMAGES
    from emsim.core.outputs import NO_INPUTS, Output
    from emsim.workflows.image import image, summarise_images

    output = output or choose_default_file([data], "-images.npz", IMAGES)
    if not picture:
        picture = output.parent / f"{output.stem}.png"
        if Output(picture, FIGURE, NO_INPUTS, "png").find_conflict():  # the user has a file of that name
            picture = choose_default_file([data], "-images.png", FIGURE)
    with open_progress_bar("image", "samples") as progress:
        images = image(data, output, picture=picture, sample=sample or None, progress=progress, **options)
    print_summary(summarise_images(images))
    count = len(images["sample"])
    click.echo(f"Wrote {count:,} image{'s' * (count > 1)} to {output}, and a picture to {picture}")


COMMANDS = (image_samples,)
