"""Create labelled directories from the exports of annotation tools and from public data sets."""
