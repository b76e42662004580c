# The Python that constraints.txt was resolved for.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY operator operator
RUN python -m venv --without-pip /opt/poolkeeper \
    && pip --python /opt/poolkeeper/bin/python install --no-cache-dir --constraint constraints.txt .

FROM ${BASE}
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --no-user-group --no-log-init --home-dir /tmp --no-create-home poolkeeper \
    && install --directory --owner 65532 --group 65532 /var/lib/poolkeeper
COPY --from=build /opt/poolkeeper /opt/poolkeeper
ENV PATH=/opt/poolkeeper/bin:$PATH \
    POOLKEEPER_STATE_DIR=/var/lib/poolkeeper
# By number, so that the kubelet can tell it isn't root.
USER 65532:65532
EXPOSE 9464
# tini reaps the orphans of local tasks.
ENTRYPOINT ["tini", "--", "poolkeeper"]
CMD ["run"]
