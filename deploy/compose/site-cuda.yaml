# Goes on top of site.yaml. The host needs the NVIDIA Container Toolkit.
services:
  site:
    image: brainib-site-cuda
    build:
      target: site-cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
