name: brainib-coordinator

x-coordinator: &coordinator
  extends: {file: common.yaml, service: confined}
  image: brainib-coordinator
  pull_policy: never
  volumes:
    - type: bind
      source: ${BRAINIB_STATE:-/var/lib/brainib-coordinator}
      target: /var/lib/brainib-coordinator
      bind: {create_host_path: false}
    - type: bind
      source: ${BRAINIB_RUNS:-/var/lib/brainib-runs}
      target: /var/lib/brainib-runs
      bind: {create_host_path: false}

services:
  coordinator:
    <<: *coordinator
    build:
      context: ../..
      dockerfile: docker/Dockerfile
      target: coordinator
      args: [TORCH_CPU_INDEX]
    ports:
      - "8443:8443"
      - "127.0.0.1:9470:9470"  # Metrics, once coordinator.toml serves them on 0.0.0.0:9470.

  # Carries the latest study on to its end. It reaches the SuperLink through the shared folder.
  study:
    <<: *coordinator
    profiles: [study]
    command: [resume]
    restart: on-failure:3
    network_mode: none
    healthcheck: {disable: true}
