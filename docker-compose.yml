# A server and four drones. `docker compose up` trains a model, and each drone then flies a replayed flight.
# See docs/compose.md.
name: skymend

x-common: &common
  image: skymend:local
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-drone: &drone
  <<: *common
  restart: on-failure
  depends_on:
    server: {condition: service_healthy}
  command:
    - sh
    - -ec
    - |
      python -m skymend.simulation.sample "$$DATA" "$$NAME"
      test -e "$$SKYMEND_DRONE_HOME/drone.json" || skymend drone join "$$INVITATIONS/$$NAME/invitation"
      python -m skymend.simulation.replay "$$DATA"/footage/*.[mM][pP]4 --wait-for "$$SKYMEND_DRONE_HOME/current.model" \
        --camera-port "$$CAMERA_PORT" --mavlink-port "$$MAVLINK_PORT" &
      exec skymend drone run "$$DATA/labelled" --out "$$DATA/results" --port "$$RESULTS_PORT" \
        --camera "tcp://127.0.0.1:$$CAMERA_PORT" --mavlink "udp:127.0.0.1:$$MAVLINK_PORT"
  healthcheck:
    test: [CMD, skymend, drone, status, --check]
    interval: 15s
    timeout: 15s
    start_period: 2m

x-drone-environment: &drone-environment
  SKYMEND_DRONE_HOME: /srv/drone/home
  SKYMEND_CACHE: /srv/drone/cache
  DATA: /srv/data
  CAMERA_PORT: "5600"
  MAVLINK_PORT: "14540"
  RESULTS_PORT: "50071"
  INVITATIONS: /srv/invitations

x-server-environment: &server-environment
  SKYMEND_SERVER_HOME: /srv/server/home
  SKYMEND_CACHE: /srv/server/cache

services:
  # Runs once, and is the only service that sees the enrolment key.
  enrol:
    <<: *common
    build: .
    pull_policy: build
    environment:
      <<: *server-environment
      SKYMEND_ENROLMENT_KEY: /srv/enrolment/enrolment.key
      ADDRESS: server:7443
      INVITATIONS: /srv/invitations
    command:
      - sh
      - -ec
      - |
        test -e "$$SKYMEND_SERVER_HOME/server.toml" ||
          skymend server init --address "$$ADDRESS" --set settle_s=120 --set check_every_s=30 --set recipe.tile_m=8
        for name in drone-1 drone-2 drone-3 drone-4; do
          test -e "$$INVITATIONS/$$name/invitation" || skymend server enrol "$$name" --out "$$INVITATIONS/$$name/invitation"
        done
    volumes:
      - server:/srv/server
      - enrolment:/srv/enrolment
      - invitation-1:/srv/invitations/drone-1
      - invitation-2:/srv/invitations/drone-2
      - invitation-3:/srv/invitations/drone-3
      - invitation-4:/srv/invitations/drone-4

  server:
    <<: *common
    restart: on-failure
    depends_on:
      enrol: {condition: service_completed_successfully}
    environment: *server-environment
    command: [skymend, server, start]
    volumes: ["server:/srv/server"]
    healthcheck:
      test: [CMD, skymend, server, health]
      interval: 10s
      timeout: 15s
      start_period: 1m

  drone-1:
    <<: *drone
    environment: {<<: *drone-environment, NAME: drone-1}
    volumes: ["drone-1:/srv/drone", "data-1:/srv/data", "invitation-1:/srv/invitations/drone-1:ro"]
  drone-2:
    <<: *drone
    environment: {<<: *drone-environment, NAME: drone-2}
    volumes: ["drone-2:/srv/drone", "data-2:/srv/data", "invitation-2:/srv/invitations/drone-2:ro"]
  drone-3:
    <<: *drone
    environment: {<<: *drone-environment, NAME: drone-3}
    volumes: ["drone-3:/srv/drone", "data-3:/srv/data", "invitation-3:/srv/invitations/drone-3:ro"]
  drone-4:
    <<: *drone
    environment: {<<: *drone-environment, NAME: drone-4}
    volumes: ["drone-4:/srv/drone", "data-4:/srv/data", "invitation-4:/srv/invitations/drone-4:ro"]

volumes:
  server:
  enrolment:
  drone-1:
  drone-2:
  drone-3:
  drone-4:
  data-1:
  data-2:
  data-3:
  data-4:
  invitation-1:
  invitation-2:
  invitation-3:
  invitation-4:
