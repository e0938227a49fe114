// Runs a job from Node.js, with nothing of clsched but its proto.
//
//   npm install @grpc/grpc-js @grpc/proto-loader
//   node examples/transpose.cjs [SERVER]

const path = require("node:path");
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const definition = loader.loadSync(path.join(__dirname, "../protos/clsched/v1/clsched.proto"), { longs: Number });
const { SchedulerService } = grpc.loadPackageDefinition(definition).clsched.v1;
const server = new SchedulerService(process.argv[2] ?? "127.0.0.1:50051", grpc.credentials.createInsecure());

const job = {
  inputs: [{ inline: { info: { shape: [2, 3], dtype: "uint8" }, data: Uint8Array.of(1, 2, 3, 4, 5, 6) } }],
  nodes: [{ index: { text: ":, ::-1" } }, { permute: { axes: [1, 0] } }],
};

server.Run({ job }, (error, response) => {
  server.close();
  if (error) throw error;
  const [{ info, data }] = response.result.outputs;
  console.log(JSON.stringify({ shape: info.shape, values: [...data] }));
});
