"""The public data sets that Skymend is evaluated on, with their credits and licences."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PublicDataset:
    """An entry of the catalogue of public data sets."""

    name: str
    content: str
    credit: str
    licence: str
    page: str
    """The URL of the publisher's page."""
    url: str | None = None
    """The URL of the archive. None if no licence is stated, in which case the user must ask the publisher."""
    md5: str | None = None
    """The expected digest of the archive, if it is verified."""


_NO_LICENCE = "none stated"

CATALOGUE = {
    dataset.name: dataset
    for dataset in (
        PublicDataset(
            "lawn-cover",
            "190 images of young wheat, with bare soil masked as damage",
            "Eschikon Wheat Segmentation, Zenkl et al. 2022, ETH Zurich",
            "CC BY-SA 4.0",
            "https://doi.org/10.3929/ethz-b-000512332",
            "https://www.research-collection.ethz.ch/bitstream/handle/20.500.11850/512332/EWS-Dataset.zip"
            "?sequence=2&isAllowed=y",
        ),
        PublicDataset(
            "scenes",
            "2,100 aerial images in 21 land-use classes",
            "UC Merced Land Use, Yang and Newsam 2010",
            "public-domain imagery, for research",
            "http://weegee.vision.ucmerced.edu/datasets/landuse.html",
            "http://weegee.vision.ucmerced.edu/datasets/UCMerced_LandUse.zip",
            md5="5b7ec56793786b6dc8a908e8854ac0e4",
        ),
        PublicDataset(
            "survey",
            "18 overlapping drone photos with positions, for inspect and map",
            "Brighton Beach, Piero Toffanin",
            "BSD 2-Clause",
            "https://github.com/pierotofy/drone_dataset_brighton_beach",
            "https://github.com/pierotofy/drone_dataset_brighton_beach/archive/"
            "9506a9bf09c9678b7d0b80b014af5b606c8a7255.zip",
        ),
        PublicDataset(
            "objects",
            "aerial scenes that include roofs, car parks and grass",
            "RSSCN7, Zou et al. 2015",
            _NO_LICENCE,
            "https://github.com/palewithout/RSSCN7",
        ),
        PublicDataset(
            "road-cracks",
            "roads from 50 m, with crack masks",
            "UAV-CrackX, Shan et al. 2024",
            _NO_LICENCE,
            "https://github.com/SHAN-JH/UAV-CrackX-Datasets",
        ),
        PublicDataset(
            "roof-collapse",
            "intact and collapsed roofs after two earthquakes",
            "Ci, Liu and Wang 2019",
            _NO_LICENCE,
            "https://github.com/city292/build_assessment",
        ),
        PublicDataset(
            "roof-rust",
            "intact and rusty metal roofs",
            "Open AI Caribbean, World Bank, WeRobotics and DrivenData 2019",
            _NO_LICENCE,
            "https://github.com/Dev-Shah/Classifying-roof-material-from-drone-imagery-using-CNNs",
        ),
    )
}
