# One image for the server and the drones. Keys, training images and models live in volumes, never in it.
FROM python:3.11-slim AS build
RUN python -m venv /opt/skymend
ENV PATH=/opt/skymend/bin:$PATH PIP_NO_CACHE_DIR=1
# PyPI's torch for Linux brings 4 GB of CUDA, which nothing here uses.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
WORKDIR /source
COPY requirements.lock .
RUN pip install --constraint requirements.lock --no-deps --index-url "$TORCH_INDEX" torch torchvision
COPY . .
RUN pip install --constraint requirements.lock .

FROM python:3.11-slim
# rasterio's wheel links to the system's expat, which the slim image lacks.
RUN apt-get update && apt-get install --yes --no-install-recommends libexpat1 && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/skymend /opt/skymend
# A new named volume takes the owner of the directory that it is mounted on.
RUN useradd --create-home --uid 10001 skymend \
    && install -d -o skymend -m 0700 /srv/server /srv/enrolment /srv/drone /srv/data /srv/invitations \
        /srv/invitations/drone-1 /srv/invitations/drone-2 /srv/invitations/drone-3 /srv/invitations/drone-4
ENV PATH=/opt/skymend/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
WORKDIR /home/skymend
CMD ["skymend", "--help"]
