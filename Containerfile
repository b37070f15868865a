# The server alone, with no TensorFlow and no model. docs/inspection.md shows how to run it.
FROM python:3.14-slim AS build
COPY . /source
RUN python -m venv /offramp \
    && /offramp/bin/pip install --no-cache-dir --constraint /source/constraints.txt '/source[cpu,serve]'

FROM python:3.14-slim
COPY --from=build /offramp /offramp
USER nobody
EXPOSE 8000
ENTRYPOINT ["/offramp/bin/offramp", "serve", "/model", "--host", "0.0.0.0"]
