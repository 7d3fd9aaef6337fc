//! The gRPC protocol, as reflection describes it: one line for each call, field and enum value.

use berth_shared::proto::DESCRIPTORS;
use prost::Message;
use prost_types::{DescriptorProto, EnumDescriptorProto, FileDescriptorSet, field_descriptor_proto::Label};
use support::golden::releases;

fn of_enum(scope: &str, kind: &EnumDescriptorProto) -> Vec<String> {
    kind.value
        .iter()
        .map(|value| format!("enum {scope}.{}: {} = {}", kind.name(), value.name(), value.number()))
        .collect()
}

fn of_message(scope: &str, message: &DescriptorProto) -> Vec<String> {
    let name = format!("{scope}.{}", message.name());
    let mut lines = vec![format!("message {name}")];
    for field in &message.field {
        let label = match field.oneof_index {
            _ if field.proto3_optional() => "optional ".into(),
            Some(index) => format!("oneof {} ", message.oneof_decl[usize::try_from(index).unwrap()].name()),
            None if field.label() == Label::Repeated => "repeated ".into(),
            None => String::new(),
        };
        let scalar = || field.r#type().as_str_name().trim_start_matches("TYPE_").to_lowercase();
        let kind = field.type_name.clone().unwrap_or_else(scalar);
        let (field, number, json) = (field.name(), field.number(), field.json_name());
        lines.push(format!("message {name}: {label}{kind} {field} = {number} (JSON: {json})"));
    }
    lines.extend(message.nested_type.iter().flat_map(|nested| of_message(&name, nested)));
    lines.extend(message.enum_type.iter().flat_map(|nested| of_enum(&name, nested)));
    lines
}

fn describe() -> Vec<String> {
    let mut lines = Vec::new();
    for file in FileDescriptorSet::decode(DESCRIPTORS).unwrap().file {
        let (package, stream) = (file.package(), |streams| if streams { "stream " } else { "" });
        for (service, call) in file.service.iter().flat_map(|s| s.method.iter().map(|call| (s.name(), call))) {
            let takes = format!("{}{}", stream(call.client_streaming()), call.input_type());
            let returns = format!("{}{}", stream(call.server_streaming()), call.output_type());
            lines.push(format!("rpc {package}.{service}/{}({takes}) returns ({returns})", call.name()));
        }
        lines.extend(file.message_type.iter().flat_map(|message| of_message(package, message)));
        lines.extend(file.enum_type.iter().flat_map(|kind| of_enum(package, kind)));
    }
    lines
}

#[test]
fn calls_fields_and_enum_values_keep_their_names_numbers_and_types() {
    let now = describe();
    for release in releases() {
        let old = release.file("protocol.txt", || now.join("\n"));
        let gone = old.lines().filter(|old| now.iter().all(|line| line != old));
        release.assert_unbroken("protocol.txt", &Vec::from_iter(gone.map(|line| format!("gone or changed: {line}"))));
    }
}
