# The three services on one GPU, and Jaeger. MODELS is a folder with model.gguf and mmproj.gguf:
#
#   MODELS=/srv/models docker compose -f deploy/compose.yaml up

x-sublet: &sublet
  image: sublet:0.1.0
  restart: unless-stopped
  # All three must have the same settings. Flags have variables; `sublet --help` names them.
  environment:
    LLAMA_ARG_MODEL: /models/model.gguf
    LLAMA_ARG_MMPROJ: /models/mmproj.gguf
    LLAMA_ARG_ENDPOINT_METRICS: "1"
    OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
  volumes:
    - ${MODELS:?name the folder with the model}:/models:ro
    - sockets:/run/sublet

x-tenant: &tenant
  <<: *sublet
  pid: service:processes
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            device_ids: ["0"]
            capabilities: [gpu]

services:
  # Holds the PID namespace in which the decoder can kill a frozen encoder, and outlives restarts of both.
  processes:
    image: sublet:0.1.0
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    restart: unless-stopped
    init: true
    entrypoint: [sleep, infinity]

  gateway:
    <<: *sublet
    command: [gateway, --sockets, /run/sublet]
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8081:8081"]
    # So that it is stopped first, and its replies can end.
    depends_on: [decoder, encoder]
    stop_grace_period: 20s
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8080/health"]
      interval: 10s
      start_period: 10m

  decoder:
    <<: *tenant
    command: [decoder, --sockets, /run/sublet]

  encoder:
    <<: *tenant
    command: [encoder, --sockets, /run/sublet]

  jaeger:
    image: jaegertracing/all-in-one:1.76.0
    restart: unless-stopped
    environment:
      COLLECTOR_OTLP_HTTP_HOST_PORT: 0.0.0.0:4318
      MEMORY_MAX_TRACES: "10000"
    ports: ["127.0.0.1:16686:16686"]

volumes:
  sockets:
