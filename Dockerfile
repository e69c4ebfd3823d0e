FROM python:3.11-slim AS build
ARG EXTRAS=hdf5,tables,video,onnx
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY client client
COPY workers workers
COPY service service
RUN python -m venv /opt/batchwell && /opt/batchwell/bin/pip install --no-cache-dir --constraint constraints.txt ".[$EXTRAS]"

FROM python:3.11-slim
COPY --from=build /opt/batchwell /opt/batchwell
RUN useradd --uid 10001 --create-home batchwell && install -d -o batchwell /state
ENV PATH=/opt/batchwell/bin:$PATH
ENV BATCHWELL_SERVER_HOST=0.0.0.0 BATCHWELL_SERVER_PORT=8470 BATCHWELL_SERVER_RUNS=/state/runs BATCHWELL_CACHE_DIR=/state/cache
USER 10001
WORKDIR /state
EXPOSE 8470
# Indexing a large data set can take minutes, during which /readyz is 503.
HEALTHCHECK --interval=5s --timeout=5s --start-period=30m CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['BATCHWELL_SERVER_PORT'])); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
CMD ["batchwell", "serve", "/data"]
