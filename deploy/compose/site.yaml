name: brainib-site

services:
  # A site dials out, and publishes no port.
  site:
    extends: {file: common.yaml, service: confined}
    image: brainib-site-cpu
    pull_policy: never
    build:
      context: ../..
      dockerfile: docker/Dockerfile
      target: site-cpu
      args: [TORCH_CPU_INDEX]
    volumes:
      - type: bind
        source: ${BRAINIB_STATE:-/var/lib/brainib-site}
        target: /var/lib/brainib-site
        bind: {create_host_path: false}
      - type: bind
        source: ${BRAINIB_DATA:?name the folder that holds the scans and the participants table}
        target: /data
        read_only: true
        bind: {create_host_path: false}
