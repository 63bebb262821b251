# A pilot federation on one machine: a broker and two nodes, for a researcher on the host. See docs/deployment.md.
name: fedmq

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile

x-hardened: &hardened
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

x-node: &node
  <<: *hardened
  image: fedmq
  # In the broker's network, so that localhost:5671 is the broker's address for the nodes and the host alike.
  network_mode: service:broker
  depends_on:
    broker: {condition: service_healthy}

services:
  setup:
    image: fedmq
    build: {<<: *build, target: node}
    user: root
    network_mode: none
    healthcheck: {disable: true}
    entrypoint: [sh, -ec]
    command:
      - |
        test -e /members/federation/federation.json || fedmq federation init /members/federation --broker localhost:5671
        for member in node:lyon node:nice researcher:ann; do
          home=/members/$${member#*:}
          test -e $$home/member.json || fedmq federation add /members/federation --$${member%:*} $${member#*:} --home $$home
        done
        chown -R 10001:10001 /members/*
    volumes:
      - federation:/members/federation
      - lyon:/members/lyon
      - nice:/members/nice
      - ann:/members/ann

  broker:
    <<: *hardened
    image: fedmq-broker
    build: {<<: *build, target: broker}
    ports: ["127.0.0.1:5671:5671"]
    volumes: ["federation:/var/lib/fedmq"]
    depends_on:
      setup: {condition: service_completed_successfully}

  lyon:
    <<: *node
    volumes: ["lyon:/var/lib/fedmq", "./data/lyon:/data:ro"]

  nice:
    <<: *node
    volumes: ["nice:/var/lib/fedmq", "./data/nice:/data:ro"]

volumes: {federation: {}, lyon: {}, nice: {}, ann: {}}
