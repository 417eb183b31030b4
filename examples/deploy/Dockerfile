# The `troupe` command and one example, on a bare Debian. From the root of the checkout:
#
#   docker build --file examples/deploy/Dockerfile --tag troupe .

FROM debian:12 AS build
COPY . /troupe
WORKDIR /troupe
RUN rm -rf build && ./dev build && ./dev test -R '^reference/' \
 && mkdir /libraries \
 && ldd build/bin/troupe build/bin/allreduce | awk '/=> \// && !/lib(c|m)\.so/ { print $3 }' \
    | sort -u | xargs cp -t /libraries

FROM debian:12-slim
COPY --from=build /libraries /usr/local/lib
COPY --from=build /troupe/build/bin/troupe /troupe/build/bin/allreduce /usr/local/bin/
RUN ldconfig && useradd --create-home --uid 1000 troupe
USER 1000
CMD ["allreduce"]
