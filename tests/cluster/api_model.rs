//! The simulation's model of the API server, against the real one.

use berth_simulation::api_script::{model_transcript, transcript};
use support::{api_server::StandaloneApiServer, runtime::block_on};

/// The test cluster's controllers would change the script's objects, so it gets an API server of its own.
#[test]
fn the_simulations_api_server_answers_as_the_real_one_does() {
    let server = StandaloneApiServer::start();
    let real = block_on(transcript(server.client.clone()));
    let model = block_on(model_transcript());

    let differences: Vec<_> = real.iter().zip(&model).filter(|(real, model)| real != model).collect();
    assert!(differences.is_empty(), "the real server's lines, each with the model's: {differences:#?}");
    assert_eq!(real.len(), model.len());
}
